"""Writes the zip of test predictions that the GLUE leaderboard takes."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from makelm.benchmarks.glue.tasks import ALL_TASKS, STSB_RANGE, Task
from makelm.errors import UserError
from makelm.files import atomic, read_json
from makelm.store.context import StepContext

_ENDINGS = {"test": "", "test_matched": "-m", "test_mismatched": "-mm"}
FILE_NAMES = {
    (task.name, split): f"{task.title}{_ENDINGS[split]}.tsv"
    for task in ALL_TASKS.values()
    for split in task.test_splits
}
"""The 11 files, by task and split."""

# The leaderboard takes these tasks' labels as names, and the others' as numbers.
_WRITTEN_AS_NAMES = ("mnli", "qnli", "rte", "ax")

Predictions = Sequence[int] | Sequence[float]


def write_submission(path: Path, predictions: Mapping[tuple[str, str], Predictions]) -> None:
    """Write all 11 files, or else nothing: the leaderboard refuses a partial submission."""
    problems = []
    for (name, split), file in FILE_NAMES.items():
        values, due = predictions.get((name, split)), ALL_TASKS[name].official_rows[split]
        if values is None:
            problems.append(f"{file} is missing")
        elif len(values) != due:
            problems.append(f"{file} would have {len(values)} rows instead of {due}")
        elif not all(map(math.isfinite, values)):
            problems.append(f"{file} would hold predictions that are not numbers")
    if problems:
        raise UserError(
            f"no GLUE submission is written, since {'; '.join(problems)}. It needs a model for "
            "each of the nine tasks, their official test files and the diagnostic set."
        )
    with atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for (name, split), file in FILE_NAMES.items():
            rows = enumerate(_spell(ALL_TASKS[name], value) for value in predictions[name, split])
            text = "index\tprediction\n" + "".join(f"{index}\t{cell}\n" for index, cell in rows)
            entry = zipfile.ZipInfo(file)  # Dated 1980, so that a rebuild gives the same bytes.
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, text, zipfile.ZIP_DEFLATED)


def _spell(task: Task, value: float) -> str:
    if task.labels is None:
        return f"{min(STSB_RANGE[1], max(STSB_RANGE[0], value)):.3f}"
    if value not in range(len(task.labels)):
        raise ValueError(f"{value} is no label id of {task.title}")
    return task.labels[int(value)] if task.name in _WRITTEN_AS_NAMES else str(int(value))


def submit(context: StepContext) -> dict[str, Any]:
    """Without all 11 files there is no zip, and the result says why; the tables still appear."""
    results = context.input_results
    if diverged := [task for task, result in results.items() if result["status"] != "ok"]:
        return {"reason": f"no GLUE submission is written, since {', '.join(diverged)} diverged."}
    predictions = {
        (task, split): values
        for task, folder in context.paths.items()
        for split, values in read_json(folder / "predictions.json").items()
    }
    try:
        write_submission(context.folder / "submission.zip", predictions)
    except UserError as error:
        return {"reason": str(error)}
    return {}
