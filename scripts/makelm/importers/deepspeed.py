"""Carries a job's DeepSpeed config into the profile's `engine` and `offload`."""

import re
from pathlib import Path, PurePosixPath

from makelm.config.document import read_small_file
from makelm.importers.conversion import Conversion, Section
from makelm.importers.job_files import parse_job_file
from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.values import integer, number, one_of, switch

_ENGINES = {0: "ddp", 1: "zero1", 2: "zero2", 3: "zero3"}
_HARMLESS = {
    "zero_* comm* *timers* wall_clock* steps_per_print flops_profiler.* tensorboard.* "
    "activation_checkpointing.*": "It tunes DeepSpeed. To keep it, set `deepspeed_config`.",
    "fp16.* bf16.* bfloat16.* prescale_gradients": "The precision follows the job's flags.",
    "train_*batch_size* gradient_accumulation_steps": "The batch follows the job's flags.",
}


def carry_deepspeed(
    job: Conversion, config: Value[str], resources: Section, written: str | None = None
) -> Value[float] | None:
    """`written` is the config's text, if the job holds it. Returns its limit on gradients."""
    if written is None and (path := job.find(config.value)):
        written = read_small_file(path)
    if written is None:
        _guess_from_name(job, config, resources)
        return None
    name = PurePosixPath(config.value).name
    inner = JobFile(Path(name))
    options = Options.of(inner, parse_job_file(inner.path, written))
    stage = options.get_or("zero_optimization.stage", _stage, 0)
    device = options.get(
        "zero_optimization.offload_optimizer.device", one_of("none", "cpu", "nvme")
    )
    offload = derived(device.value != "none", device) if device else None
    resources.put("engine", _ENGINES[stage.value], stage, config)
    if stage.value:
        resources.put("offload", offload or options.get("zero_optimization.cpu_offload", switch))
    for option in options:
        if option.raw == "auto":
            option.leave("It follows the job's flags.")
            option.raw = None
    clipping = options.get("gradient_clipping", number)
    options.leave(_HARMLESS)
    options.leave({"optimizer.* scheduler.*": "The study follows the job's flags."}, matters=True)
    for option in options:
        option.name, option.line = f"{name}: {option.name}", config.origins[0].line
        job.file.options.append(option)
    return clipping


def _stage(raw: object) -> int:
    if (stage := integer(raw)) not in _ENGINES:
        raise ValueError(f"ZeRO has no stage {stage}. Use 0 to 3")
    return stage


def _guess_from_name(job: Conversion, config: Value[str], resources: Section) -> None:
    name = PurePosixPath(config.value).name
    if not (match := re.search(r"(?:stage|zero)[-_]?([0-3])", name.lower())):
        config.leave(
            "The file is not on this machine. Set `engine` in the profile, and check that the "
            "file changed no optimizer, schedule or clipping.",
            matters=True,
        )
        return
    resources.put("engine", _ENGINES[int(match[1])], config)
    # Tk-Instruct's own stage2.config and stage3.config keep the optimizer on the CPU.
    if match[1] != "0" and ("offload" in name.lower() or name == f"stage{match[1]}.config"):
        resources.put("offload", True, config)
    job.differs(f"{match[0]}: the DeepSpeed file is not on this machine, so only its name is read.")
