"""Finds, before a step starts, that its weights can't fit. Only what is certain is counted."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from makelm.config.deepspeed_settings import uses_deepspeed
from makelm.config.resources import Resources
from makelm.config.training import training_bytes_per_weight
from makelm.environment import nvidia_smi
from makelm.errors import UserError
from makelm.launch.profile import Profile
from makelm.planning.architectures import architecture_of
from makelm.planning.model_files import count_parameters
from makelm.planning.steps import Local, Requirement, Step
from makelm.store.plan import Plan
from makelm.units import format_bytes, format_count


@dataclass(frozen=True)
class Limit:
    bytes_per_weight: int
    """What the step holds at once, for each of the model's weights."""
    available_bytes: int
    where: str
    hint: str

    def problem(self, parameters: int) -> str | None:
        if (needed := parameters * self.bytes_per_weight) <= self.available_bytes:
            return None
        return (
            f"a model of {format_count(parameters)} parameters takes at least "
            f"{format_bytes(needed)} of memory at any micro-batch size, and {self.where} has "
            f"{format_bytes(self.available_bytes)}. {self.hint}"
        )


def memory_problems(plan: Plan, profile: Profile, until: Collection[str] = ()) -> Iterator[str]:
    """One for each entry with a model that is known by now, and too large."""
    seen, saved_parameters = set(), cache(_saved_parameters)
    for step, limits in _limited_steps(plan, profile, until):
        parameters = _parameters(step, plan, saved_parameters) if step.entry not in seen else 0
        if problem := next(filter(None, (limit.problem(parameters) for limit in limits)), None):
            seen.add(step.entry)
            yield f"'{step.name}': {problem}"


def enforce_memory_limits(plan: Plan, profile: Profile, until: Collection[str] = ()) -> None:
    """Refuse what can't fit, and have models that are yet to be downloaded checked then.

    What follows the rules in `until` is left out: it may be meant for another machine.
    """
    for problem in memory_problems(plan, profile, until):
        raise UserError(problem)
    for step, limits in list(_limited_steps(plan, profile, until)):
        source = step.inputs.get("model")
        if source and not isinstance(source, Local) and source.stage == "download":
            arguments = {"limits": [vars(limit) for limit in limits]}
            fit = Requirement("model", f"{__name__}:fits", f"entry '{step.entry}'", arguments)
            plan.todo[step.key] = replace(step, requirements=(*step.requirements, fit))


def fits(folder: Path, limits: list[dict[str, Any]]) -> None:
    for limit in limits:
        if problem := Limit(**limit).problem(_saved_parameters(folder)):
            raise UserError(problem)


def _steps_until(plan: Plan, rules: Collection[str]) -> list[Step]:
    needed = set()
    for step in reversed(plan.todo.values()):
        if not rules or step.key in needed or {step.kind.rule, step.kind.part_rule} & {*rules}:
            needed |= {step.key, *(parent.key for parent in step.parents)}
    return [step for step in plan.todo.values() if step.key in needed]


def _limited_steps(
    plan: Plan, profile: Profile, until: Collection[str]
) -> Iterator[tuple[Step, list[Limit]]]:
    """One that starts from another's model is left out: making that model took as much."""
    known: dict[tuple[Any, ...], list[Limit]] = {}
    for step in _steps_until(plan, until):
        source = step.inputs.get("model")
        is_made_here = source and not isinstance(source, Local) and source.stage != "download"
        if step.kind.distributed and not is_made_here:
            alike = (step.kind.name, step.entry, step.model, _bytes_for_training(step.settings))
            if alike not in known:
                known[alike] = list(_limits(profile, profile.resources_for(step), alike[-1]))
            yield step, known[alike]


def _bytes_for_training(settings: dict[str, Any]) -> int:
    is_frozen = settings.get("freeze_encoder") or settings.get("method") in ("lora", "p_tuning")
    if is_frozen or "optimizer" not in settings:
        return 0
    return training_bytes_per_weight(settings["optimizer"]["kind"])


def _limits(profile: Profile, resources: Resources, for_training: int) -> Iterator[Limit]:
    is_divided = uses_deepspeed(resources) or resources.model_ranks > 1
    # Whatever it keeps, every process first builds the whole model in fp32.
    on_host = resources.local_ranks * (4 if is_divided or resources.gpus else 4 + for_training)
    if profile.scheduler != "local":
        # PJM gives whole nodes, whatever the profile's `memory` says.
        if profile.scheduler != "pjm" and "mem" not in profile.settings.slurm.omit:
            hint = "Raise 'memory' in the profile's resources."
            yield Limit(on_host, resources.memory_mb * 2**20, "the job", hint)
        return
    import psutil

    host_bytes = psutil.virtual_memory().total + psutil.swap_memory().total
    yield Limit(on_host, host_bytes, "this machine", "Use a smaller model, or a larger machine.")
    if resources.gpus and not is_divided and (gpu_bytes := _largest_gpu_bytes()):
        hint = "Use 'engine: zero3' with more GPUs or with 'offload: true', or 'method: lora'."
        share = gpu_bytes // resources.jobs_per_gpu
        where = "the GPU" if resources.jobs_per_gpu == 1 else "the job's share of the GPU"
        if for_training:
            yield Limit(4 + for_training, share, where, hint)
        else:
            yield Limit(2, share, where, "Use a larger GPU, or 'gpus: 0'.")


def _largest_gpu_bytes() -> int:
    sizes = nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits") or ""
    return max((int(size) * 2**20 for size in sizes.split() if size.isdecimal()), default=0)


def _parameters(step: Step, plan: Plan, saved_parameters: Callable[[Path], int]) -> int:
    """At least so many."""
    if source := step.inputs.get("model"):
        folder = plan.store.locate(source)
        return saved_parameters(folder)
    model = step.settings.get("model", {})
    spec = architecture_of(model.get("type"))
    # Another type, or its config, may share layers.
    is_known = spec.head and model.get("hidden_size") and not model.get("config")
    return spec.shape(model, 0).layer_weights if is_known else 0


def _saved_parameters(folder: Path) -> int:
    try:
        return count_parameters(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return 0  # Loading it will say what is wrong.
