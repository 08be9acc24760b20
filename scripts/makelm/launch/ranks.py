"""Joins a job's ranks. `python -m makelm.launch.ranks FOLDER NUM_RANKS` checks an all-reduce."""

import argparse
import logging
import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from makelm.errors import UserError
from makelm.launch.ranks_local import OWN_RANK, die_with_parent, run_local_ranks
from makelm.launch.ranks_team import Failure, OnEnd, Team

log = logging.getLogger(__name__)

# Within a Slurm allocation, mpiexec's ranks all inherit one SLURM_PROCID, so it comes last.
_RANK_NAMES = (OWN_RANK, "PMIX_RANK", "SLURM_PROCID")
_LOCAL_RANK_NAMES = (OWN_RANK, "PLE_RANK_ON_NODE", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
# These tell attempts apart even while an earlier one is still waiting for its ranks.
_ATTEMPT_NAMES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "PJM_JOBID")
# Long enough for rank 0 to write a large checkpoint. Dead ranks are found without it.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Place:
    rank: int
    local_rank: int


def find_place(num_ranks: int) -> Place:
    """This process's rank, as whatever started it has said."""
    rank, local_rank = (
        next((os.environ[name] for name in names if name in os.environ), "")
        for names in (_RANK_NAMES, _LOCAL_RANK_NAMES)
    )
    if not rank.isdecimal():
        raise UserError("neither SLURM_PROCID nor PMIX_RANK is set. Start with srun or mpiexec.")
    if int(rank) >= num_ranks:
        raise UserError(
            f"rank {rank} was started, but the job has {num_ranks} ranks. Make the scheduler's "
            "options agree with 'nodes' and 'ranks_per_node' in the profile."
        )
    return Place(int(rank), int(local_rank if local_rank.isdecimal() else rank))


def join_team(folder: Path, name: str, num_ranks: int, on_end: OnEnd, *, nodes: int) -> Team:
    if OWN_RANK in os.environ:
        die_with_parent()
    team = Team(find_place(num_ranks).rank, num_ranks, on_end)
    attempt = [os.environ[name] for name in _ATTEMPT_NAMES if name in os.environ]
    team.meet(folder / "ranks" / f"{'-'.join([name, *attempt])}.json", one_node=nodes == 1)
    return team


def start_collectives(team: Team, *, gpus: bool) -> None:
    """Set up `torch.distributed`: NCCL with GPUs, and else gloo."""
    import torch
    from torch import distributed

    device_index = find_place(team.size).local_rank
    if gpus and torch.cuda.is_available():
        # A scheduler may show each rank only its own card.
        device_index %= torch.cuda.device_count()
        torch.cuda.set_device(device_index)
    if team.on_loopback and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # DeepSpeed reads these.
    os.environ.update(RANK=str(team.rank), WORLD_SIZE=str(team.size), LOCAL_RANK=str(device_index))
    listener = team.listen() if team.rank == 0 else None
    port = team.gather(listener and listener.getsockname()[1])[0]
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        team.address, port, team.size, team.rank == 0, _COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )  # fmt: skip
    # Without a GPU the engine says what is wrong, in better words than NCCL.
    backend = "nccl" if gpus and torch.cuda.is_available() else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=team.rank, world_size=team.size, timeout=_COLLECTIVE_TIMEOUT
    )


def _check(team: Team, *, gpus: bool) -> None:
    import torch
    from torch import distributed

    if gpus and not torch.cuda.is_available():
        raise UserError(f"torch finds no GPU on {socket.gethostname()}.")
    start_collectives(team, gpus=gpus)
    total = torch.tensor(team.rank + 1, device="cuda" if gpus else "cpu")
    distributed.all_reduce(total)
    if int(total) != (due := team.size * (team.size + 1) // 2):
        raise UserError(f"the all-reduce gave {int(total)} on rank {team.rank}, not {due}.")
    hosts = ", ".join(sorted(set(team.gather(socket.gethostname()))))
    if team.rank == 0:
        print(f"all-reduce ok: {team.size} ranks over {distributed.get_backend()} on {hosts}")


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
    arguments = parser.parse_args()
    if not arguments.ranks_started and not any(name in os.environ for name in _RANK_NAMES):
        return run_local_ranks("makelm.launch.ranks", sys.argv[1:], arguments.num_ranks)[0]
    try:
        team = join_team(
            arguments.folder, "check", arguments.num_ranks, _show_end,
            nodes=1 if OWN_RANK in os.environ else arguments.num_ranks,
        )  # fmt: skip
    except UserError as error:
        log.error("makelm: %s", error)
        return 2
    try:
        _check(team, gpus=arguments.gpus)
    except Exception as error:
        team.abort(1, {"message": f"rank {team.rank}: {error}", "bad_input": False})
    return team.finish(0)


if __name__ == "__main__":
    sys.exit(main())
