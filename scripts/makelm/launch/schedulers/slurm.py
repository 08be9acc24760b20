"""What a job asks of Slurm, whether the cluster has that, and which jobs are alive."""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from makelm.config.resources import Resources
from makelm.config.settings import OneOrMore, Settings
from makelm.errors import UserError, suggest
from makelm.spelling import ending
from makelm.units import format_duration

SUBMIT, QUERY, CANCEL = "sbatch", "squeue", "scancel"


class Slurm(Settings):
    omit: OneOrMore[Literal["mem", "gres"]] = Field(default_factory=list)
    """Options to leave out of `sbatch`, for a site that hands out whole nodes and rejects them.
    `memory` then only sizes buffers, and `gpus` only counts a node's processes."""


@dataclass(frozen=True)
class Nodes:
    """Nodes of one partition that have the same hardware."""

    partition: str
    max_seconds: int | None
    count: int
    cpus: int
    memory_mb: int
    gres: str

    def gpus(self, kind: str | None) -> int:
        listed = re.findall(r"(?:^|,)gpu(?::([^:,(]+))?(?::no_consume)?:(\d+)", self.gres)
        return sum(int(count) for name, count in listed if kind in (None, name))


@dataclass(frozen=True)
class Request:
    """One job's request to Slurm. A resource that the site takes no option for is 0."""

    resources: Resources
    memory_mb: int
    gpus: int
    gpu_type: str | None

    @classmethod
    def of(
        cls, resources: Resources, gpu_type: str | None = None, omit: Collection[str] = ()
    ) -> "Request":
        memory_mb = 0 if "mem" in omit else resources.memory_mb
        return cls(resources, memory_mb, 0 if "gres" in omit else resources.gpus, gpu_type)

    @property
    def gres(self) -> str | None:
        kind = f"{self.gpu_type}:" if self.gpu_type else ""
        return f"gpu:{kind}{self.gpus}" if self.gpus else None


def plugin_resources(request: Request) -> dict[str, int | str]:
    """Resources for Snakemake's Slurm plugin. On one node, one task starts all the ranks."""
    resources = request.resources
    given = {"slurm_partition": resources.partition, "slurm_account": resources.account}
    asked: dict[str, int | str] = {name: value for name, value in given.items() if value}
    asked |= {"nodes": resources.nodes, "mem_mb": request.memory_mb}
    if request.gres:
        # Not the plugin's `gpu`, which counts over the whole job.
        asked["gres"] = request.gres
    if resources.nodes > 1:
        # The plugin refuses one task per node, and would make `tasks` a count for each GPU.
        per_node = resources.local_ranks
        asked |= {"tasks_per_node": per_node} if per_node > 1 else {"tasks": resources.nodes}
        asked |= {"mpi": "srun", "tasks_per_gpu": 0}
    return asked


def srun(resources: Resources) -> list[str]:
    """The worker's command prefix. Also for one task, since Slurm signals and binds only steps."""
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


def why_unschedulable(request: Request, nodes: list[Nodes]) -> str | None:
    """Why no partition could ever run the job. Slurm would say so late, or let it wait for ever."""
    resources, gpu_type = request.resources, request.gpu_type
    known = {group.partition for group in nodes}
    named = resources.partition.split(",") if resources.partition else sorted(known)
    for name in named:
        if name not in known:
            return f"asks for the partition '{name}', which Slurm lacks. {suggest(name, known)}"
    place = f"partition '{resources.partition}'" if resources.partition else "the cluster"
    fitting = [group for group in nodes if group.partition in named]
    needs: dict[str, tuple[int, Callable[[Nodes], int], str]] = {
        f"{gpu_type or ''} GPUs".strip(): (request.gpus, lambda n: n.gpus(gpu_type), "gpus"),
        "CPUs": ((resources.threads or 1) * resources.local_ranks, lambda n: n.cpus, "threads"),
        "MB of memory": (request.memory_mb, lambda n: n.memory_mb, "memory"),
    }
    for unit, (needed, offered, key) in needs.items():
        most = max(map(offered, fitting), default=0)
        if not (fitting := [group for group in fitting if offered(group) >= needed]):
            return (
                f"asks for {needed} {unit} on a node, but {place} has at most {most}. "
                f"Lower '{key}', or name another 'partition'.{_unmanaged(key, most)}"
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


def _unmanaged(key: str, most: int) -> str:
    """sinfo shows 1 MB, or no GPU, where Slurm doesn't hand these out."""
    option = {("memory", 1): "mem", ("gpus", 0): "gres"}.get((key, most))
    return f" If the site takes no --{option}, add `slurm: {{omit: [{option}]}}`." if option else ""


def submit(name: str, request: Request, script: Path, log: Path) -> str:
    """Submit a job outside Snakemake, with one task on each node, and return its id."""
    resources = request.resources
    options = {
        "job-name": name, "output": log, "nodes": resources.nodes, "ntasks": resources.nodes,
        "cpus-per-task": resources.threads, "mem": request.memory_mb,
        "time": math.ceil(resources.time_seconds / 60), "partition": resources.partition,
        "account": resources.account, "gres": request.gres,
    }  # fmt: skip
    words = [f"--{option}={value}" for option, value in options.items() if value]
    return call("sbatch", "--parsable", *words, str(script)).split()[-1].partition(";")[0]


def live(job_ids: Collection[str]) -> set[str]:
    """The pending or running jobs among these. Lists all, since squeue fails on a purged id."""
    return _jobs_of_user() & set(job_ids)


def user_has_jobs() -> bool:
    return bool(_jobs_of_user())


def _jobs_of_user() -> set[str]:
    return set(
        call("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i").split()
    )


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
        raise UserError(failure_message(program, result))
    return result.stdout


def failure_message(program: str, result: "subprocess.CompletedProcess[str]") -> str:
    """Includes standard output, where a site's filter may give its reason."""
    said = (ending(stream, 500) for stream in (result.stdout, result.stderr))
    return f"{program} failed: " + "\n".join(filter(None, said))


def _seconds(limit: str) -> int | None:
    """Parse [[days-]hours:]minutes:seconds; None for `infinite`."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", limit)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
