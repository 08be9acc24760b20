"""Tries each `model.config`, and each new model of a less usual type, before anything runs.

Only a study that has one of these loads transformers.
"""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from makelm.errors import UserError
from makelm.planning.architectures import architecture_of
from makelm.planning.model_checks import enforce
from makelm.planning.steps import Local, Requirement, Step
from makelm.plugins import load_function
from makelm.store.plan import Plan

_MAX_DRY_RUNS = 50


def check_model_configs(plan: Plan) -> None:
    """That of a checkpoint that is yet to be downloaded is checked right after the download."""
    _try_own_code(plan)
    tried = set()
    for step in list(plan.todo.values()):
        for role, model_type, fields in _own_fields(step):
            place = plan.graph.document.place(("pretrain", step.entry, "model"))
            source = step.inputs.get(role)
            need = Requirement(
                role, "makelm.models.folders:check_fields", place, {"fields": fields}
            )
            if source and not isinstance(source, Local) and source.key in plan.todo:
                known = plan.todo[step.key]
                plan.todo[step.key] = replace(known, requirements=(*known.requirements, need))
                continue
            attempt = repr((source, model_type, step.settings["model"], step.kind.produces))
            # A launcher may have only Snakemake, and leave the rest to its containers.
            if attempt in tried or not find_spec("transformers"):
                continue
            tried.add(attempt)
            if source is None:
                _check_new(plan, step, model_type, fields, place)
                continue
            folder = plan.store.locate(source)
            if folder.exists():
                enforce(need, folder)


def _try_own_code(plan: Plan) -> None:
    """Once for each entry and its settings, whatever the models and seeds."""
    steps = {
        repr((step.entry, step.settings | {"seed": 0})): step
        for step in plan.todo.values()
        if step.inputs.keys() & {"benchmark", "objective"}
    }
    for step in list(steps.values())[:_MAX_DRY_RUNS] if find_spec("transformers") else ():
        load_function("makelm.own_code.dry_run:try_own_code")(step)


def _own_fields(step: Step) -> list[tuple[str, str, dict[str, Any]]]:
    """Of each model to try: the input that it may start from, its type, and the fields."""
    if step.kind.stage != "pretrain":
        return []
    model = step.settings["model"]
    if "decoder_config" not in model:
        is_pre_ln = model.get("layer_norm") == "pre"
        found = [("model", "megatron-bert" if is_pre_ln else model["type"], model["config"])]
    elif "model" in step.inputs:
        found = []  # A whole VAE, which is checked as its step starts.
    else:
        found = [("encoder", "bert", model["config"]), ("decoder", "gpt2", model["decoder_config"])]
    return [
        (role, model_type, fields or {})
        for role, model_type, fields in found
        if fields or (role not in step.inputs and not architecture_of(model_type).head)
    ]


def _check_new(plan: Plan, step: Step, model_type: str, fields: dict[str, Any], place: str) -> None:
    is_causal = step.kind.produces == "causal LM" or model_type == "gpt2"
    try:
        if plugin := step.inputs.get("architecture"):
            classifies = any(one.kind.produces == "classifier" for one in plan.todo.values())
            check = load_function("makelm.models.new_models:check_plugin")
            check(step.settings, plan.store.locate(plugin), is_causal, classifies)
        else:
            model = step.settings["model"] | {"type": model_type, "config": fields}
            load_function("makelm.models.new_models:check_stock_type")(model, is_causal)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
