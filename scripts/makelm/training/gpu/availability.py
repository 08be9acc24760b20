"""Says why torch can't use this machine's GPU. `python -m` checks, and lists the GPUs."""

import re
import socket
import sys

import torch

from makelm.environment import nvidia_smi
from makelm.errors import UserError

# By CUDA's major version, from NVIDIA's table of minor version compatibility.
_OLDEST_DRIVERS = {12: 525, 13: 580}
_CUDA_12_BUILD = (
    "the CUDA 12 build: `make install TORCH=cu126`, or for an image "
    "`makelm containers --torch cu126`; docs/containers.md says where its wheel comes from"
)


def require_usable_gpu() -> None:
    if not torch.cuda.is_available():
        raise UserError(f"torch finds no GPU. {_why_unavailable()}")
    capability, built = torch.cuda.get_device_capability(), torch.cuda.get_arch_list()
    if not built or any(_runs_on(target, capability) for target in built):
        return
    is_old = all(capability < _capability(target) for target in built)
    hint = _CUDA_12_BUILD if is_old else "a build of torch for a newer CUDA"
    raise UserError(
        f"the {torch.cuda.get_device_name()} has compute capability {capability[0]}."
        f"{capability[1]}, and this torch has kernels only for {', '.join(built)}. Install {hint}."
    )


def _why_unavailable() -> str:
    driver, cuda = _driver_version(), torch.version.cuda
    if driver is None:
        return (
            f"No NVIDIA driver answers on {socket.gethostname()}. Check `nvidia-smi` there, or "
            "set 'gpus: 0' in the profile."
        )
    if cuda is None:
        return f"This torch is a CPU build. Install a CUDA build, such as {_CUDA_12_BUILD}."
    oldest = _OLDEST_DRIVERS.get(int(cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < oldest:
        would_do = int(driver.partition(".")[0]) >= _OLDEST_DRIVERS[12]
        return (
            f"The NVIDIA driver is {driver}, and this torch's CUDA {cuda} needs {oldest} or newer. "
            f"Update the driver{f', or install {_CUDA_12_BUILD}' if would_do else ''}."
        )
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return f"CUDA says: {str(error).splitlines()[0]} Check CUDA_VISIBLE_DEVICES."
    return "Check CUDA_VISIBLE_DEVICES."


def _driver_version() -> str | None:
    listing = nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader") or ""
    found = re.match(r"\d+\.[\d.]+", listing)
    return found[0] if found else None


def _capability(target: str) -> tuple[int, int]:
    return divmod(int(re.sub(r"\D", "", target)), 10)


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Machine code (`sm_80`) runs within its major version, and PTX (`compute_80`) on all later."""
    built = _capability(target)
    return built <= capability and (target.startswith("compute") or built[0] == capability[0])


if __name__ == "__main__":
    try:
        require_usable_gpu()
    except UserError as error:
        sys.exit(str(error))
    print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep="\n")
