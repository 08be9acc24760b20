"""A Philly job that runs one of Optimus's training scripts."""

import re
import shlex
from pathlib import PurePosixPath
from typing import Any

from makelm.config.document import Document
from makelm.importers.command_line import Word, is_assignment, read_flags
from makelm.importers.conversion import IMAGE, STORE, Conversion
from makelm.importers.optimus import carry_optimus
from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.secrets import SECRET
from makelm.importers.values import count, switch, text
from makelm.importers.variables import carry_variables

KEYS = ("ConfigFile", "ExtraParams", "ClusterId", "VcId", "MinGPUs")

_GPUS_PER_NODE = 8
_REASONS = {
    "credentials credentials.*": SECRET,
    "ClusterId VcId UserName BuildId ToolType IsDebug RackId IsMemCheck IsCrossRack Queue "
    "SubmitCode OneProcessPerContainer DynamicContainerSize NumOfContainers": (
        "It tells Philly where and how to place the job."
    ),
    "Registry Repository Tag CustomDockerName": IMAGE,
    "Inputs volumes.*": "It mounts the old cluster's storage. The study names its own paths.",
    "OutputRoot* LogRoot* Outputs": STORE,
    "PrevModelPath": "Optimus's scripts never read it.",
    "Timeout": "Philly's unit for it is not known. Set `timeout` in the profile.",
}


def import_philly(file: JobFile, document: Document) -> Conversion:
    job = Conversion(file, "a Philly job for Optimus")
    options = Options.of(file, document)
    script = options.require("ConfigFile", lambda raw: PurePosixPath(text(raw)).name)
    if not re.fullmatch(r"run_lm_vae_(pre)?training\w*\.py", script.value):
        hint = "Only Optimus's run_lm_vae_pretraining*.py and run_lm_vae_training.py are imported."
        raise file.error(f"the job runs {script.value}. {hint}", script)
    flags = read_flags(file, _words(options, "ExtraParams"))

    resources = job.profile.at("resources", "pretrain")
    gpus = options.get_or("MinGPUs", count, 1)
    if (no_cuda := flags.get("--no_cuda", switch)) and no_cuda.value:
        job.base_profile = "local"
        gpus.leave("With --no_cuda the job ran on the CPU.")
        gpus = derived(1, no_cuda)
    elif gpus.value > _GPUS_PER_NODE:
        job.base_profile = "slurm"
        each = max(size for size in range(1, _GPUS_PER_NODE + 1) if gpus.value % size == 0)
        resources.put("nodes", gpus.value // each, gpus)
        resources.put("gpus", each, gpus)
    else:
        resources.put("gpus", gpus)
    carry_optimus(job, script, flags, gpus, resources)
    job.study.put("report.title", options.get("JobName", text))
    carry_variables(job, _variables(options), resources)
    options.leave(_REASONS)
    return job


def _split(raw: Any) -> list[str]:
    try:
        return shlex.split(str(raw))
    except ValueError:
        raise ValueError("a quote is never closed. Close it") from None


def _words(options: Options, name: str) -> list[Word]:
    given = options.get(name, _split) or Value([])
    options.expand(name)
    return [Word(word, given.origins[0].line or 1) for word in given.value]


def _variables(options: Options) -> Options:
    variables = Options(options.file)
    for word in _words(options, "CustomMPIArgs"):
        if is_assignment(word.text):
            name, _, value = word.text.partition("=")
            variables.add(name, word.line, value)
        elif re.fullmatch(r"--?[a-z][\w-]*|[A-Z_]+", word.text) and word.text != "-x":
            option = options.file.add(f"CustomMPIArgs {word.text}", word.line, "")
            option.leave("makelm starts the processes itself.")
    return variables
