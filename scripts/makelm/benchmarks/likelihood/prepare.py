"""The step that reads a task's rows, and puts the shots before each question."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from makelm.benchmarks.likelihood.examples import Example, save_examples
from makelm.benchmarks.likelihood.rows import Row, read_rows
from makelm.benchmarks.likelihood.settings import Prompt
from makelm.benchmarks.likelihood.tasks import ALL_TASKS, find_files, labels_beside
from makelm.benchmarks.likelihood.templates import make_examples
from makelm.errors import UserError, suggest
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext


def prepare_task(context: StepContext) -> dict[str, Any]:
    settings = context.settings
    prompt, task = Prompt(**settings["prompt"]), ALL_TASKS.get(settings["task"])
    shots = settings.get("shots", 0)
    scored = _by_member(context, prompt, "scored")
    if not scored:
        hint = "Add its file, or leave the task out."
        raise UserError(f"{context.name}: the dataset has no {settings['split']} set. {hint}")
    pools = _by_member(context, prompt, "shots") if shots else {}
    if shots and not pools:
        context.warn(f"{context.name} has no training rows: its shots are other scored rows.")
    examples: list[Example] = []
    for member, own in scored.items():
        kept = own[: settings["max_examples"]]
        pool = pools.get(member, []) if pools else own
        examples += _with_shots(context, prompt, kept, pool) if shots else kept
    save_examples(context.folder, examples)
    # Without the shots, so that runs with more and with fewer can be paired.
    asked = [[one.text, one.choices, one.answer] for one in examples]
    result = {"rows": len(examples), "fingerprint": digest_of(asked)}
    if task and len(scored) < len(task.members):
        context.warn(f"{task.title} is over {len(scored)} of its {len(task.members)} tasks.")
    if task and task.official_rows:
        result["official"] = (settings["split"], len(examples)) == (task.split, task.official_rows)
    return result | _sizes(examples, prompt)


def _by_member(context: StepContext, prompt: Prompt, part: str) -> dict[str, list[Example]]:
    """`part` is `scored` or `shots`."""
    settings, task = context.settings, ALL_TASKS.get(context.settings["task"])
    group = task.group or task.name if task else None
    rows: list[Row] = []
    target = str(prompt.doc_to_target)
    columns = [target] if not task and target.isidentifier() else []
    for member, path, labels in _files(context, part):
        rows += read_rows(path, group, member, labels, settings.get("encoding"), columns)
    if task and task.members:
        known = ALL_TASKS[str(group)].members
        for row in (row for row in rows if row.member not in known):
            hint = suggest(row.member, known)
            raise UserError(f"{row.place}: '{row.member}' is no subject of {group}. {hint}")
        rows = [row for row in rows if row.member in task.members]
    listed = prompt.doc_to_choice if isinstance(prompt.doc_to_choice, list) else []
    if listed and rows and part == "scored" and set(listed) <= rows[0].fields.keys():
        hint = "For a column's text, write '{{" + listed[0] + "}}'."
        context.warn(f"The choices of {context.name} are the columns' names. {hint}")
    trusted = bool(task) and any("repo" in one for one in context.input_results.values())
    found = defaultdict(list)
    for example in make_examples(rows, prompt, trusted=trusted) if rows else ():
        found[example.member].append(example)
    return dict(sorted(found.items()))


def _files(context: StepContext, part: str) -> Iterator[tuple[str, Path, Path | None]]:
    """Each with the member that it holds, and its file of labels. Roles are `PART.MEMBER`."""
    if archive := context.paths.get("archive"):
        task = ALL_TASKS[context.settings["task"]]
        if split := task.split if part == "scored" else task.shots_split:
            for member, path in find_files(archive, task, split).items():
                yield member, path, labels_beside(path)
    for role, path in sorted(context.paths.items()):
        name, _, member = role.partition(".")
        if name == part:
            for file in sorted(path.rglob("*.parquet")) if path.is_dir() else [path]:
                yield member, file, context.paths.get(f"labels.{role}")


def _with_shots(
    context: StepContext, prompt: Prompt, examples: list[Example], pool: list[Example]
) -> Iterator[Example]:
    """Each question draws its own, in turn, so that `max_examples` changes none."""
    shots, seed = context.settings["shots"], context.settings.get("shot_seed")
    rng = random.Random(seed)
    for example in examples:

        def others(candidates: list[Example], example: Example = example) -> list[Example]:
            return [one for one in candidates if not _gives_away(one, example)][:shots]

        drawn = others(pool if seed is None else rng.sample(pool, min(shots + 1, len(pool))))
        if len(drawn) < shots and seed is not None:
            drawn = others(rng.sample(pool, len(pool)))
        if len(drawn) < shots:
            whose = f"{context.name} {example.member}".strip()
            raise UserError(f"{whose} has only {len(drawn)} rows for shots. Lower 'shots'.")
        solved = "".join(one.as_shot(prompt) for one in drawn)
        yield replace(example, opening=example.opening + solved)


def _gives_away(shot: Example, asked: Example) -> bool:
    """A copy of the question does, also with its choices reordered or with other wrong ones."""
    is_alike = shot.choices[shot.answer] == asked.choices[asked.answer]
    return shot.text == asked.text and (is_alike or shot.choices == asked.choices)


def _sizes(examples: list[Example], prompt: Prompt) -> dict[str, int]:
    """For the estimate."""
    contexts = continuations = 0
    for requests in (one.requests(prompt) for one in examples):
        contexts += len(requests[0][0].encode())
        continuations += sum(len(text.encode()) for _, text in requests)
    return {"context_bytes": contexts, "continuation_bytes": continuations}
