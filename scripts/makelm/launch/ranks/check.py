"""The doctor's check of an all-reduce: `python -m makelm.launch.ranks.check FOLDER NUM_RANKS`."""

import argparse
import logging
import os
import platform
import socket
import sys
import time
from pathlib import Path

from makelm.errors import UserError
from makelm.files import write_json
from makelm.launch.ranks.local import OWN_RANK, run_local_ranks
from makelm.launch.ranks.process_group import RANK_VARIABLES, Failure, ProcessGroup, find_rank
from makelm.locks import is_locked
from makelm.locks import lease as leases
from makelm.units import format_bytes

log = logging.getLogger(__name__)

BANDWIDTH_FILE = "all-reduce.json"
LOCK, SEEN, MISSED = "lock", "lock-seen-on-", "lock-missed-on-"
"""The doctor holds `LOCK` in the folder, and each node leaves a file that says if it saw that."""


def sees_holder(path: Path) -> bool:
    """Whether a process here would leave this lock alone for as long as its holder lives."""
    first, limit = leases.holders(path), time.monotonic() + leases.EXPIRY_SECONDS
    while first and leases.holders(path) == first:
        if time.monotonic() > limit:
            return False  # Its renewals don't show here.
        time.sleep(leases.RENEW_SECONDS / 10)
    return is_locked(path)


def _check(group: ProcessGroup, folder: Path, *, gpus: bool) -> None:
    import torch
    from torch import distributed

    from makelm.training.gpu.availability import require_usable_gpu

    if gpus:
        require_usable_gpu()
    group.init_collectives(gpus=gpus)
    total = torch.tensor(group.rank + 1, device="cuda" if gpus else "cpu")
    distributed.all_reduce(total)
    if int(total) != (expected := group.size * (group.size + 1) // 2):
        raise UserError(f"the all-reduce gave {int(total)} on rank {group.rank}, not {expected}.")
    bandwidth, backend = _bus_bandwidth(group.size, gpus=gpus), distributed.get_backend()
    hosts = ", ".join(sorted(set(group.gather(socket.gethostname()))))
    if group.rank == 0:
        found = {
            "ranks": group.size,
            "backend": backend,
            "bus_bandwidth_bytes_per_second": bandwidth,
        }
        write_json(folder / BANDWIDTH_FILE, found)
        speed = f"{format_bytes(bandwidth)}/s"
        print(f"all-reduce ok: {group.size} ranks over {backend} on {hosts}, at {speed}")


def _bus_bandwidth(num_ranks: int, *, gpus: bool) -> float:
    """Bytes a second, counted as nccl-tests does, so that it compares with a link's own speed.

    It shows when NCCL has found no InfiniBand, and has fallen back to TCP in silence.
    """
    import torch
    from torch import distributed

    values = torch.zeros(2**25 if gpus else 2**21, device="cuda" if gpus else "cpu")
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        distributed.all_reduce(values)
        float(values[0])  # Waits for a GPU.
        seconds.append(time.perf_counter() - started)
    return values.nbytes * 2 * (num_ranks - 1) / num_ranks / min(seconds)


def _show_end(code: int, failure: Failure | None) -> int:
    if failure:
        log.error("makelm: %s", failure["message"])
    return code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that every node sees")
    parser.add_argument("num_ranks", type=int)
    parser.add_argument("--gpus", action="store_true", help="use one GPU a rank, and NCCL")
    parser.add_argument("--ranks-started", action="store_true", help="by srun or mpiexec")
    parser.add_argument("--lock", action="store_true", help="also check the folder's lock")
    arguments = parser.parse_args()
    folder, size = arguments.folder, arguments.num_ranks
    if not arguments.ranks_started and not any(name in os.environ for name in RANK_VARIABLES):
        return run_local_ranks("makelm.launch.ranks.check", sys.argv[1:], size)[0]
    if arguments.lock:
        (folder / f"{SEEN if sees_holder(folder / LOCK) else MISSED}{platform.node()}").touch()
    try:
        group = ProcessGroup(find_rank(size), size, _show_end)
        group.rendezvous(folder, "check", one_node=OWN_RANK in os.environ)
    except UserError as error:
        log.error("makelm: %s", error)
        return 2
    try:
        _check(group, folder, gpus=arguments.gpus)
    except Exception as error:
        group.abort(1, {"message": f"rank {group.rank}: {error}", "bad_input": False})
    return group.finish(0)


if __name__ == "__main__":
    sys.exit(main())
