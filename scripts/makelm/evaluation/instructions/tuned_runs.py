"""What a scoring step takes over from the steps before it, since it stands for the whole run."""

import os
import shutil
from typing import Any

from makelm.store.context import StepContext
from makelm.store.store import HISTORY


def whole_result(context: StepContext, scores: list[dict[str, Any]]) -> dict[str, Any]:
    """After tuning, the folder also gets its curves, and a link to the model for selection."""
    if tuning := context.paths.get("tuning"):
        (context.folder / "model").symlink_to(os.path.relpath(tuning / "model", context.folder))
        if (tuning / HISTORY).exists():
            shutil.copyfile(tuning / HISTORY, context.folder / HISTORY)
    earlier = [context.input_results.get(role, {}) for role in ("tuning", "loss", "answers")]
    warnings = (warning for result in earlier for warning in result.get("warnings", ()))
    return {
        **{name: value for result in earlier for name, value in result.items()},
        "status": "ok",
        "scores": [*scores, *(score for result in earlier for score in result.get("scores", ()))],
        "warnings": list(dict.fromkeys(warnings)),
    }
