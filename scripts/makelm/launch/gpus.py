"""Allocates this machine's GPUs: `python -m makelm.launch.gpus COUNT SHARES GROUPS COMMAND`.

A GPU is taken by `flock` on a file, which the command inherits. So it is free again however the
job ends, and runs in other workdirs keep off it too. Jobs that share a GPU hold that lock
together, and each a file of its own for one of the GPU's equal shares.
"""

import fcntl
import json
import os
import re
import sys
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from makelm.environment import nvidia_smi
from makelm.errors import UserError

VISIBLE = "CUDA_VISIBLE_DEVICES"

GpuGroups = list[dict[str, str]]
"""For each group, its GPUs' CUDA ids and the names of their locks: the UUID, where known."""


def installed_gpus() -> dict[str, str] | None:
    """UUIDs by index, or None where the driver can't say."""
    if (listing := nvidia_smi("-L")) is None:
        return None
    by_index = dict(re.findall(r"^GPU (\d+):.*\(UUID: ([\w-]+)\)", listing, re.MULTILINE))
    return by_index | {name: name for name in re.findall(r"UUID: (MIG-[\w-]+)", listing)}


def usable_groups(groups: list[list[str]]) -> GpuGroups:
    """The profile's groups, or with none all GPUs as one, less those that are not visible."""
    installed, inherited = installed_gpus(), os.environ.get(VISIBLE)

    def lock_name(gpu: str) -> str | None:
        if installed is None:
            return gpu
        # CUDA takes any unique start of a UUID.
        by_uuid = (uuid for uuid in installed.values() if "-" in gpu and uuid.startswith(gpu))
        return installed.get(gpu) or next(by_uuid, None)

    if inherited is None:
        visible = [gpu for gpu in installed or {} if gpu.isdecimal()]
    else:
        given = (gpu.strip() for gpu in inherited.split(","))
        visible = [gpu for gpu in given if re.fullmatch(r"\w[\w-]*", gpu) and lock_name(gpu)]
    if not visible:
        cause = f"{VISIBLE} is '{inherited}'" if inherited is not None else "nvidia-smi lists none"
        raise UserError(
            f"the profile asks for GPUs, but there is none to use: {cause}. "
            "Use the profile local, or remove 'gpus' and 'gpu_groups' from this one."
        )
    for gpu in (gpu for group in groups for gpu in group):
        if not lock_name(gpu):
            raise UserError(
                f"'gpu_groups' names GPU {gpu}, but this machine has only "
                f"{', '.join(installed or {})}. Correct the profile."
            )
    allowed = {lock_name(gpu) for gpu in visible}
    usable = [
        {gpu: name for gpu in group if (name := lock_name(gpu))
         and (inherited is None or name in allowed)}
        for group in groups or [visible]
    ]  # fmt: skip
    if not any(usable):
        raise UserError(f"{VISIBLE} is '{inherited}', which leaves no GPU of 'gpu_groups'.")
    return [group for group in usable if group]


def command_prefix(groups: GpuGroups, count: int, shares: int = 1) -> list[str]:
    """The prefix that makes a command wait for `count` GPUs, and see only them.

    With several `shares` it waits for one of that many shares of a GPU.
    """
    return [sys.executable, "-P", "-m", __name__, str(count), str(shares), json.dumps(groups)]


def jobs_at_once(groups: GpuGroups, count: int) -> int:
    """How many jobs of `count` GPUs fit."""
    return sum(len(group) // count for group in groups) or sum(map(len, groups)) // count


def take(groups: GpuGroups, count: int) -> dict[str, int]:
    """Lock `count` GPUs if they are free now, and return their descriptors by id.

    They lie in one group. Only a job that is larger than every group takes several, whole.
    """
    spans = count > max(map(len, groups))
    held: dict[str, int] = {}
    for group in groups:
        free = _lock_free(group, len(group) if spans else count)
        if len(free) == (len(group) if spans else count):
            held |= free
            if len(held) >= count:
                return held
        else:
            _release(free.values())
    _release(held.values())
    return {}


def take_share(groups: GpuGroups, shares: int) -> dict[str, list[int]]:
    """Lock a share of a GPU if one is free now, and return its descriptors under the GPU's id.

    Jobs spread over the GPUs before any gets a second. A GPU is divided in one way at a time,
    or the jobs' parts of its memory could add up to more than it has.
    """
    for share in range(shares):
        for gpu, name in (item for group in groups for item in group.items()):
            locks = [_lock(name, fcntl.LOCK_SH), _lock(f"{name}.{share}-of-{shares}")]
            held = [descriptor for descriptor in locks if descriptor is not None]
            if held == locks and not _is_divided_otherwise(name, shares):
                return {gpu: held}
            _release(held)
    return {}


def _is_divided_otherwise(name: str, shares: int) -> bool:
    for path in _locks_folder().glob(f"{name}.*-of-*"):
        if not path.name.endswith(f"-of-{shares}"):
            if (descriptor := _lock(path.name, fcntl.LOCK_SH)) is None:
                return True
            os.close(descriptor)
    return False


def _lock_free(group: dict[str, str], limit: int) -> dict[str, int]:
    held: dict[str, int] = {}
    for gpu, name in group.items():
        if len(held) < limit and (descriptor := _lock(name)) is not None:
            held[gpu] = descriptor
    return held


def _lock(name: str, mode: int = fcntl.LOCK_EX) -> int | None:
    descriptor = os.open(_locks_folder() / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _locks_folder() -> Path:
    # Not TMPDIR, which may differ between two runs on one machine.
    folder = Path(os.environ.get("MAKELM_CARD_LOCKS") or f"/tmp/makelm-cards-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _release(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _try_to_take(groups: GpuGroups, count: int, shares: int) -> dict[str, list[int]]:
    if shares > 1:
        return take_share(groups, shares)
    return {gpu: [descriptor] for gpu, descriptor in take(groups, count).items()}


def main() -> None:
    count, shares, groups = map(json.loads, sys.argv[1:4])
    command, tries = sys.argv[4:], 0
    while not (held := _try_to_take(groups, count, shares)):
        if (tries := tries + 1) == 25:
            print("Waiting for GPUs that other jobs hold.", file=sys.stderr, flush=True)
        time.sleep(0.2)
    for descriptor in chain(*held.values()):
        os.set_inheritable(descriptor, True)
    if VISIBLE not in os.environ:
        # CUDA would count the fastest GPU first, unlike nvidia-smi.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ[VISIBLE] = ",".join(list(held)[:count])
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
