"""The sentences beneath a table: what was measured, how, and what it may be compared with."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from makelm.planning.decisions import PRUNED, TAKEN
from makelm.planning.runs import describe
from makelm.results.comparisons import Comparison
from makelm.results.conditions import Note, on_passes, on_software, on_updates, scored_runs
from makelm.results.resampling import NUM_RESAMPLES
from makelm.results.sweeps import Sweep
from makelm.results.tables import AVERAGE, EntryTable
from makelm.results.wording import first_few, seed_title
from makelm.units import counted

_MAX_OF_A_KIND = 4


def score_notes(built: EntryTable, sweeps: Sequence[Sweep]) -> list[Note]:
    return [
        *on_seeds(built),
        *_on_data(built),
        *_on_selection(built, sweeps),
        *_on_pruning(sweeps),
        *_on_trouble(built),
        *_on_conditions(built),
        *_warnings(built),
        *map(Note, built.table.notes),
        *(Note(notice, for_paper=False, is_warning=True) for notice in built.table.notices),
    ]


def comparison_notes(comparisons: Sequence[Comparison]) -> list[Note]:
    tested = [comparison for comparison in comparisons if comparison.p is not None]
    replicates = {cell.replicate for comparison in tested for cell in comparison.cells}
    notes = [Note("Difference: the row's score minus the baseline's.", essential=False)]
    if tested:
        units = " or ".join(sorted({each.unit for each in tested if each.unit}))
        bootstrap = f"a paired bootstrap of {units} ({NUM_RESAMPLES} resamples)"
        seeds = " or ".join(sorted({seed_title(name) for name in replicates if name}))
        method = f"a t interval over the differences for each {seeds}" if seeds else bootstrap
        widened = f", widened by {bootstrap}" if seeds and units else ""
        notes += [
            Note(f"95% interval and two-sided p: {method}{widened}.", essential=False),
            Note(
                f"Holm's p is corrected for {counted(len(tested), 'test')}; * marks it under 0.05."
            ),
        ]
    if any(cell.is_of_fixed_model for comparison in comparisons for cell in comparison.cells):
        notes.append(
            Note("Without several pretraining seeds, a claim is about that fixed model only.")
        )
    if any(comparison.is_unpaired for comparison in tested):
        notes.append(Note("Seeds unpaired: each side's seeds add their own variance.", False))
    if any(cell.lost for comparison in tested for cell in comparison.cells):
        notes.append(Note("Runs without a score are left out, which may flatter their arm."))
    if any(each.baseline.entry != each.row.entry for each in comparisons):
        runs = [
            (one.run.entry, one)
            for each in comparisons
            for cell in each.cells
            for one in cell.outcomes
        ]
        notes += map(Note, on_software(runs))
    return notes


def on_seeds(built: EntryTable) -> Iterator[Note]:
    cells = [cell for cell in built.cells if cell.values and cell.replicate]
    if names := dict.fromkeys(cell.replicate for cell in cells if len(cell.values) > 1):
        seeds = " or ".join(f"{seed_title(name)}s" for name in names if name)
        spread = "the standard deviation" if built.spread == "sd" else "half its 95% t interval"
        yield Note(f"Mean ± {spread} over n {seeds}.")
        if any(len(cell.parts[0].scored) > len(cell.values) for cell in cells):
            yield Note("The runs that share such a seed are averaged first.", essential=False)
        if any(name and "pretrain" not in name for name in names):
            yield Note("An interval over fine-tuning seeds is about that starting model only.")
    elif cells:
        yield Note("One seed gives no interval. Add 'seeds' before comparing.")


def _on_data(built: EntryTable) -> Iterator[Note]:
    sizes, official = defaultdict(set), defaultdict(set)
    for cell in built.cells:
        for score in cell.scores if cell.column.metric != AVERAGE else ():
            place = f"{built.spec.task_title(cell.column.task)} {score['split']}".strip()
            sizes[place].add(score["examples"])
            if not _is_custom(built, cell.column.task):
                official[place].add(score.get("official"))
    if sizes:
        listed = [
            f"{place} ({' or '.join(f'{size:,}' for size in sorted(counts))} examples)"
            for place, counts in sizes.items()
        ]
        yield Note(f"Scored on: {', '.join(listed)}.", essential=False)
    if whole := [place for place, flags in official.items() if flags == {True}]:
        yield Note(f"The full official set: {', '.join(whole)}.", essential=False)
    if partial := [place for place, flags in official.items() if False in flags]:
        places = ", ".join(partial)
        yield Note(f"Not the official set ({places}), so don't compare with published scores.")
    if subsets := _distinct(
        built.spec.task_title(one.run.task)
        for cell in built.cells
        for one in cell.outcomes
        if not _is_custom(built, one.run.task)
        if one.manifest and one.manifest.result.get("official_train") is False
    ):
        yield Note(f"Not tuned on the full official training set: {', '.join(subsets)}.", False)
    spec = built.spec
    if spec.tasks_note and any(column.task in spec.tasks for column in built.columns):
        yield Note(spec.tasks_note, essential=False)
    for column in built.columns:
        if column.metric == AVERAGE and spec.average:
            caveat = "" if column.task == spec.average.title else f" {spec.average.partial_note}"
            yield Note(spec.average.note + caveat, essential=bool(caveat))
    if any(cell.mark for cell in built.cells):
        yield Note(
            "Within a column, compare only cells with the same letter: the others were scored "
            "on different examples or under another tokenizer."
        )
    if spec.published and built.published:
        yield Note(spec.published.source)


def _is_custom(built: EntryTable, task: str) -> bool:
    """A user's own task has no official set to fall short of."""
    return bool(built.spec.tasks) and task not in built.spec.tasks


def _on_selection(built: EntryTable, sweeps: Sequence[Sweep]) -> Iterator[Note]:
    decided = [sweep for sweep in sweeps if sweep.chosen]
    taken = _distinct(_taken(built))
    yield from map(Note, taken)
    if not (sweeps or taken) and built.table.section != "evaluate":
        yield Note("No selection: the hyperparameters were fixed.", essential=False)
    for where in _distinct(_selected_on(built, sweep) for sweep in decided):
        yield Note(f"Hyperparameters were selected on the mean over seeds, {where}.")
    at_edge = defaultdict(list)
    for sweep in decided:
        for edge in sweep.edges:
            at_edge[edge].append(sweep.title)
    for edge, titles in at_edge.items():
        yield Note(f"At the grid's edge ({edge}): {first_few(titles, _MAX_OF_A_KIND)}.")


def _on_pruning(sweeps: Sequence[Sweep]) -> Iterator[Note]:
    pruned = [sweep for sweep in sweeps if sweep.pruned]
    if pruned:
        yield Note("Successive halving dropped configurations early; one of them might have won.")
    for index, sweep in enumerate(pruned):
        rungs = (
            f"after {share:.0%} of the updates, {first_few([f'({describe(g)})' for g in grids], 9)}"
            for share, grids in sweep.pruned.items()
        )
        text = f"Pruned for {sweep.title}: {'; '.join(rungs)}."
        yield Note(text, is_overflow=index >= _MAX_OF_A_KIND)


def _taken(built: EntryTable) -> Iterator[str]:
    for _, one in scored_runs(built):
        if one.training and (taken := one.training.settings.get(TAKEN)):
            yield f"Taken from the grid of {taken['entry']}: the chosen hyperparameters."


def _selected_on(built: EntryTable, sweep: Sweep) -> str:
    split = sweep.column.split
    if built.table.section == "pretrain":
        return "by held-out loss"
    if split == "holdout":
        return "on a part held out of train"
    name = "dev" if split.startswith("validation") else split
    if any(column.split == split for column in built.columns):
        return f"on the {name} set, by convention, which flatters these scores"
    return f"on the {name} set"


def _on_trouble(built: EntryTable) -> Iterator[Note]:
    by_status = defaultdict(list)
    for row in built.rows:
        for one in row.outcomes:
            if one.status not in ("ok", PRUNED) or one.setback:
                task = built.spec.task_title(built.task_of(one.run))
                labels = describe(one.labels)
                words = (one.run.model, task and f"on {task}", labels and f"({labels})")
                name = " ".join(word for word in words if word)
                if one.setback:
                    by_status["ended worse than it began"].append(f"{name}, {one.setback}")
                else:
                    by_status[one.status].append(name)
    for status, names in by_status.items():
        yield Note(f"{status.capitalize()} ({len(names)}): {first_few(names, 4)}.")
    if any(cell.is_at_chance for cell in built.cells):
        yield Note("At chance: the score can't be told from guessing, at the 95% level.")
    if any(cell.is_constant for cell in built.cells):
        yield Note("Constant: the model gave the same prediction for every example.")


def _on_conditions(built: EntryTable) -> Iterator[Note]:
    runs = scored_runs(built)
    sentences = [*on_software(runs), *on_passes(runs), *on_updates(built, runs)]
    for index, sentence in enumerate(sentences):
        yield Note(sentence, is_overflow=index >= _MAX_OF_A_KIND)


def _warnings(built: EntryTable) -> Iterator[Note]:
    """What the steps themselves had to say, such as that prompts were cut."""
    rows: dict[str, dict[str, None]] = defaultdict(dict)
    warnings: set[str] = set()
    for row in built.rows:
        for one in row.outcomes:
            if one.manifest and one.selected and one.status == "ok":
                result = one.manifest.result
                warnings.update(result.get("warnings", ()))
                for warning in (*result.get("warnings", ()), *result.get("notes", ())):
                    rows[warning][built.short_name(row)] = None
    for index, (warning, names) in enumerate(rows.items()):
        who = "" if len(names) == len(built.rows) else f"{first_few(list(names), 3)}: "
        yield Note(
            who + warning, is_overflow=index >= _MAX_OF_A_KIND, is_warning=warning in warnings
        )


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
