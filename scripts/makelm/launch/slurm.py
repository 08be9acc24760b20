"""What a job asks of Slurm, whether the cluster has that, and which jobs are alive."""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from makelm.errors import UserError, suggest
from makelm.study.resources import Resources
from makelm.units import format_duration


@dataclass(frozen=True)
class Nodes:
    """Alike nodes of one partition."""

    partition: str
    max_seconds: int | None
    count: int
    cpus: int
    memory_mb: int
    gres: str

    def gpus(self, kind: str | None) -> int:
        listed = re.findall(r"(?:^|,)gpu(?::([^:,(]+))?(?::no_consume)?:(\d+)", self.gres)
        return sum(int(count) for name, count in listed if kind in (None, name))


def plugin_resources(resources: Resources, gpu_type: str | None) -> dict[str, int | str]:
    """For Snakemake's Slurm plugin. On one node the job is one task, which starts its own ranks."""
    given = {"slurm_partition": resources.partition, "slurm_account": resources.account}
    asked: dict[str, int | str] = {name: value for name, value in given.items() if value}
    asked["nodes"] = resources.nodes
    if resources.gpus:
        # Not the plugin's `gpu`, which counts over the whole job.
        asked["gres"] = gres(resources.gpus, gpu_type)
    if resources.nodes > 1:
        # The plugin refuses one task per node, and would make `tasks` a count for each GPU.
        per_node = resources.local_ranks
        asked |= {"tasks_per_node": per_node} if per_node > 1 else {"tasks": resources.nodes}
        asked |= {"mpi": "srun", "tasks_per_gpu": 0}
    return asked


def gres(gpus: int, gpu_type: str | None) -> str:
    return f"gpu:{gpu_type}:{gpus}" if gpu_type else f"gpu:{gpus}"


def srun(resources: Resources) -> list[str]:
    """The words before the worker. Also for one task, since Slurm signals and binds only steps."""
    threads, ranks = resources.threads or 1, resources.local_ranks
    tasks, cpus = (ranks, threads) if resources.nodes > 1 else (1, ranks * threads)
    return [
        *("srun", "--export=ALL", f"--nodes={resources.nodes}"),
        *(f"--ntasks={resources.nodes * tasks}", f"--cpus-per-task={cpus}"),
    ]


def cluster_nodes() -> list[Nodes]:
    listing = call("sinfo", "--noheader", "--all", "--exact", "--format=%R|%l|%D|%c|%m|%G")
    rows = (line.strip().split("|") for line in listing.splitlines())
    return [
        Nodes(row[0], _seconds(row[1]), int(row[2]), int(row[3]), int(row[4]), row[5])
        for row in rows
        if len(row) == 6 and all(map(str.isdecimal, row[2:5]))
    ]


def misfit(resources: Resources, gpu_type: str | None, nodes: list[Nodes]) -> str | None:
    """Why no partition could ever run the job. Slurm would say so late, or let it wait for ever."""
    known = {group.partition for group in nodes}
    named = resources.partition.split(",") if resources.partition else sorted(known)
    for name in named:
        if name not in known:
            return f"asks for the partition '{name}', which Slurm lacks. {suggest(name, known)}"
    place = f"partition '{resources.partition}'" if resources.partition else "the cluster"
    fitting = [group for group in nodes if group.partition in named]
    needs: dict[str, tuple[int, Callable[[Nodes], int], str]] = {
        f"{gpu_type or ''} GPUs".strip(): (resources.gpus, lambda n: n.gpus(gpu_type), "gpus"),
        "CPUs": ((resources.threads or 1) * resources.local_ranks, lambda n: n.cpus, "threads"),
        "MB of memory": (resources.memory_mb, lambda n: n.memory_mb, "memory"),
    }
    for unit, (needed, offered, key) in needs.items():
        most = max(map(offered, fitting), default=0)
        if not (fitting := [group for group in fitting if offered(group) >= needed]):
            return (
                f"asks for {needed} {unit} on a node, but {place} has at most {most}. "
                f"Lower '{key}', or name another 'partition'."
            )
    seconds = resources.time_seconds
    longest = max(group.max_seconds or seconds for group in fitting)
    if longest < seconds:
        return (
            f"asks for {resources.time}, but {place} allows {format_duration(longest)}. "
            "Lower 'time': training goes on in the next job."
        )
    fitting = [group for group in fitting if (group.max_seconds or seconds) >= seconds]
    most = max(sum(group.count for group in fitting if group.partition == name) for name in named)
    if most < resources.nodes:
        return f"asks for {resources.nodes} nodes, but {place} has {most} that fit. Lower 'nodes'."
    return None


def submit(name: str, resources: Resources, gpu_type: str | None, script: Path, log: Path) -> str:
    """For a job outside Snakemake, with one task on each node. Returns its id."""
    options = {
        "job-name": name, "output": log, "nodes": resources.nodes, "ntasks": resources.nodes,
        "cpus-per-task": resources.threads, "mem": resources.memory_mb,
        "time": math.ceil(resources.time_seconds / 60), "partition": resources.partition,
        "account": resources.account, "gres": resources.gpus and gres(resources.gpus, gpu_type),
    }  # fmt: skip
    words = [f"--{option}={value}" for option, value in options.items() if value]
    return call("sbatch", "--parsable", *words, str(script)).split()[-1].partition(";")[0]


def live(job_ids: Collection[str]) -> set[str]:
    """Those that wait or run. All are listed, since a forgotten id is an error to squeue."""
    listing = call("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i")
    return set(listing.split()) & set(job_ids)


def cancel(job_ids: Collection[str]) -> None:
    if job_ids:
        call("scancel", "--quiet", *job_ids)


def call(program: str, *arguments: str) -> str:
    if not shutil.which(program):
        raise UserError(f"{program} is not on PATH. Use this profile on a Slurm login node.")
    # These variables would filter or reshape the answer.
    env = {
        k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    result = subprocess.run(
        [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env
    )
    if result.returncode:
        raise UserError(f"{program} failed: {result.stderr.strip()[-500:]}")
    return result.stdout


def _seconds(limit: str) -> int | None:
    """Of [[days-]hours:]minutes:seconds; None for `infinite`."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", limit)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
