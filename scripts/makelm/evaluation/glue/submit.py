"""The step that gathers test predictions into the leaderboard's zip."""

from typing import Any

from makelm.errors import UserError
from makelm.evaluation.glue.submission import write_submission
from makelm.files import read_json
from makelm.store.context import StepContext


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
