"""Carries a job's environment variables into the profile."""

from fnmatch import fnmatchcase

from makelm.importers.conversion import Conversion, Section
from makelm.importers.options import Options
from makelm.importers.secrets import SECRET, is_secret
from makelm.importers.values import count, text, unknown_parts

# Only what is known to tune a library is copied: any other variable may hold a secret.
_TUNING = (
    "NCCL_*", "GLOO_*", "CUDA_*", "CUBLAS_*", "TORCH_*", "PYTORCH_*", "OMP_*", "KMP_*", "MKL_*",
    "DNNL_*", "UCX_*", "FI_*", "OMPI_MCA_*", "XOS_MMM_*", "TOKENIZERS_PARALLELISM",
)  # fmt: skip
_REASONS = {
    "CUDA_VISIBLE_DEVICES": "makelm hands out the cards. To choose them, set `gpu_groups`.",
    "MASTER_* WORLD_SIZE RANK LOCAL_RANK NODE_RANK": "makelm sets it for each process.",
    "*CACHE HF_HOME TORCH_HOME TORCH_EXTENSIONS_DIR": "Downloads and shards go into the store.",
    "*PATH PYTHON* LD_PRELOAD CUDA_HOME": "It points into the old installation.",
    "WANDB_*": "makelm sends only curves and settings, as the study's `tracking` says.",
}


def carry_variables(job: Conversion, variables: Options, resources: Section) -> None:
    """`variables` has each one under its own name."""
    resources.put("threads", variables.get("OMP_NUM_THREADS", count))
    for variable in variables:
        if is_secret(variable.name):
            variable.leave(SECRET)
    variables.leave(_REASONS)
    for variable in variables:
        if variable.targets or variable.reason or variable.raw in (None, ""):
            continue
        if not any(fnmatchcase(variable.name, pattern) for pattern in _TUNING):
            variable.leave("makelm doesn't read it. If a library does, add it to `env`.")
        elif unknown_parts(str(variable.raw)):
            variable.leave("Only running the script would tell its value. Add it to `env`.")
        elif (
            job.profile.root.get("env", {}).get(variable.name, value := str(variable.raw)) != value
        ):
            variable.leave("An earlier task gives it another value, and a profile has one `env`.")
        else:
            job.profile.at("env").put(variable.name, variables.get(variable.name, text))
