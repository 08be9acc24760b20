"""What scoring answers adds: metrics of the `evaluate` library, and the run's earlier results."""

import math
import os
import shutil
from collections.abc import Sequence
from numbers import Real
from typing import Any

from makelm.config.instructions import Metric
from makelm.errors import UserError, suggest
from makelm.store.context import StepContext
from makelm.store.store import HISTORY


def further_metrics(
    context: StepContext, predictions: Sequence[str], references: Sequence[list[str]]
) -> dict[str, float]:
    values = {}
    for role, written in zip(context.roles("metric"), context.settings["metrics"], strict=True):
        metric, module = Metric(**written), _load(context, role)
        wanted = references if _takes_lists(module) else [each[0] for each in references]
        try:
            outputs = module.compute(
                predictions=list(predictions), references=list(wanted), **(metric.options or {})
            )
        except Exception as error:  # Anything can go wrong in another's code.
            raise UserError(
                f"the metric {metric.name} failed ({type(error).__name__}: {error}). It gets texts "
                "as 'predictions' and 'references'; give all else under its 'options'."
            ) from error
        values[metric.column] = _reported(metric, outputs)
    return values


def _load(context: StepContext, role: str) -> Any:
    from makelm.data.download.metric import CACHE, load_metric

    script, cache = context.paths[role], context.scratch / role
    if download := context.input_results.get(role):
        # A copy, since the library writes locks beside what it reads.
        if (script / CACHE).is_dir():
            shutil.copytree(script / CACHE, cache, dirs_exist_ok=True)
        script /= download["script"]
    return load_metric(script, cache, context.scratch)


def _takes_lists(module: Any) -> bool:
    forms = module.features if isinstance(module.features, list) else [module.features]
    return any(
        isinstance(form.get("references"), list) or hasattr(form.get("references"), "feature")
        for form in forms
    )


def _reported(metric: Metric, outputs: Any) -> float:
    given = outputs if isinstance(outputs, dict) else {"score": outputs}
    numbers = {name: float(value) for name, value in given.items() if isinstance(value, Real)}
    usual = [metric.stem, "score", *(numbers if len(numbers) == 1 else ())]
    key = metric.key or next((name for name in usual if name in numbers), "")
    if key not in numbers:
        hint = suggest(key, numbers)
        raise UserError(f"the metric {metric.name}: set 'key' to a number that it gives. {hint}")
    if not math.isfinite(numbers[key]):
        raise UserError(f"the metric {metric.name} gave {numbers[key]}. Fix it, or remove it.")
    return numbers[key]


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
