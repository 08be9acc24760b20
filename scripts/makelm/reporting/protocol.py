"""The sentences beneath a table: what was measured, how, and what it may be compared with."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from makelm.reporting.comparisons import Comparison
from makelm.reporting.references import SOURCE, published_scores
from makelm.reporting.resampling import NUM_RESAMPLES
from makelm.reporting.sweeps import Sweep
from makelm.reporting.tables import AVERAGE, EntryTable
from makelm.reporting.wording import counted, first_few, seed_title, task_title
from makelm.study.glue_tasks import TASKS
from makelm.study.runs import describe

_MAX_OF_A_KIND = 4


class Note(NamedTuple):
    text: str
    essential: bool = True
    """Whether the summary in the terminal has it too."""
    for_paper: bool = True
    """Whether the Markdown and LaTeX tables have it too."""
    is_overflow: bool = False
    """Whether the terminal only counts it, having shown enough of its kind."""


def score_notes(built: EntryTable, sweeps: Sequence[Sweep]) -> list[Note]:
    return [
        *_on_seeds(built),
        *_on_data(built),
        *_on_selection(built, sweeps),
        *_on_trouble(built),
        *_warnings(built),
        *map(Note, built.table.notes),
        *(Note(notice, for_paper=False) for notice in built.table.notices),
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
    return notes


def _on_seeds(built: EntryTable) -> Iterator[Note]:
    cells = [cell for cell in built.cells if cell.values and cell.replicate]
    if names := dict.fromkeys(cell.replicate for cell in cells if len(cell.values) > 1):
        seeds = " or ".join(f"{seed_title(name)}s" for name in names if name)
        yield Note(f"Mean ± half its 95% t interval over n {seeds}.")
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
            place = f"{task_title(cell.column.task)} {score['split']}".strip()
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
        task_title(one.run.task)
        for cell in built.cells
        for one in cell.outcomes
        if not _is_custom(built, one.run.task)
        if one.manifest and one.manifest.result.get("official_train") is False
    ):
        yield Note(f"Not tuned on the full official training set: {', '.join(subsets)}.", False)
    if built.table.family == "glue" and any(column.task in TASKS for column in built.columns):
        yield Note("Dev scores don't compare with the leaderboard's test scores.", essential=False)
    for column in built.columns:
        if column.metric == AVERAGE:
            rule = "Average: the mean within each task, then over tasks, as GLUE takes it."
            caveat = "" if column.task == "GLUE" else " Partial: not the GLUE score of nine tasks."
            yield Note(rule + caveat, essential=bool(caveat))
    if any(cell.mark for cell in built.cells):
        yield Note(
            "Within a column, compare only cells with the same letter: the others were scored "
            "on different examples or under another tokenizer."
        )
    if published_scores(built):
        yield Note(SOURCE)


def _is_custom(built: EntryTable, task: str) -> bool:
    """A user's own task has no official set to fall short of."""
    return built.table.family == "glue" and task not in TASKS


def _on_selection(built: EntryTable, sweeps: Sequence[Sweep]) -> Iterator[Note]:
    decided = [sweep for sweep in sweeps if sweep.chosen]
    if not sweeps and built.table.section != "evaluate":
        yield Note("No selection: the hyperparameters were fixed.", essential=False)
    for where in _distinct(_selected_on(built, sweep) for sweep in decided):
        yield Note(f"Hyperparameters were selected on the mean over seeds, {where}.")
    for index, sweep in enumerate(decided):
        edge = f" At the grid's edge ({', '.join(sweep.edges)})." if sweep.edges else ""
        chosen = describe(sweep.chosen or {})
        yield Note(
            f"Chosen for {sweep.title}: {chosen}.{edge}", is_overflow=index >= _MAX_OF_A_KIND
        )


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
            if one.status != "ok":
                task = task_title(built.task_of(one.run))
                labels = describe(one.labels)
                words = (one.run.model, task and f"on {task}", labels and f"({labels})")
                by_status[one.status].append(" ".join(word for word in words if word))
    for status, names in by_status.items():
        yield Note(f"{status.capitalize()} ({len(names)}): {first_few(names, 4)}.")
    if any(cell.is_constant for cell in built.cells):
        yield Note("Constant: the model gave the same prediction for every example.")


def _warnings(built: EntryTable) -> Iterator[Note]:
    """What the steps themselves had to say, such as that prompts were cut."""
    rows: dict[str, dict[str, None]] = defaultdict(dict)
    for row in built.rows:
        for one in row.outcomes:
            if one.manifest and one.selected and one.status == "ok":
                result = one.manifest.result
                for warning in (*result.get("warnings", ()), *result.get("notes", ())):
                    rows[warning][built.short_name(row)] = None
    for index, (warning, names) in enumerate(rows.items()):
        who = "" if len(names) == len(built.rows) else f"{first_few(list(names), 3)}: "
        yield Note(who + warning, is_overflow=index >= _MAX_OF_A_KIND)


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
