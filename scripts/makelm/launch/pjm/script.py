"""A PJM site's settings, and the job script that they and one job's needs make."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from makelm.study.settings import OneOrMore, Settings

# How PJM unquotes `#PJM` lines is undocumented, so they hold only what needs no escaping.
_PLAIN = r"[A-Za-z0-9_.:/@+=-]+"


def _plain(value: str) -> str:
    if not re.fullmatch(_PLAIN, value) or value.startswith("-"):
        raise ValueError(
            f"{value!r} can't stand in a #PJM line. Use letters, digits and _.:/@+=- only, "
            "or pass it through `args`"
        )
    return value


Plain = Annotated[str, AfterValidator(_plain)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*$")]


class Pjm(Settings):
    rscunit: Plain | None = None
    rscgrp: Plain | None = None
    """The resource group: PJM's queue."""
    group: Plain | None = None
    """The project group (-g), which Fugaku requires."""
    limits: dict[Name, Plain] = Field(default_factory=dict)
    """Further -L options, such as {gpu: 1} or {freq: 2200}."""
    variables: dict[Name, Plain] = Field(default_factory=dict)
    """-x variables, which PJM reads at submission, such as PJM_LLIO_GFSCACHE."""
    merge_output: bool = True
    """-j: standard error goes to the job's log too."""
    statistics: bool = True
    """-S: a statistics file beside the job's log."""
    args: OneOrMore[str] = Field(default_factory=list)
    """Further words for pjsub's command line, such as --no-check-directory."""

    @field_validator("limits")
    @classmethod
    def _refuse_second_source(cls, limits: dict[str, str]) -> dict[str, str]:
        for name in ("rscunit", "rscgrp"):
            if name in limits:
                raise ValueError(f"{name} has a key of its own, beside `limits`")
        if "elapse" in limits:
            raise ValueError("elapse comes from `time` under `resources`: set it there")
        if "node" in limits:
            raise ValueError("node comes from `nodes` under `resources`: set it there")
        return limits


@dataclass(frozen=True)
class Job:
    name: str
    seconds: int
    log: Path
    """Gets the job's output; `.stats` and `.err` files lie beside it. `%j` is the job id."""
    nodes: int = 1
    ranks_per_node: int = 1


def job_name(name: str) -> str:
    """At most 63 of PJM's characters, starting with a letter."""
    name = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    return (name if name[:1].isalpha() else f"j{name}")[:63]


def render(site: Pjm, job: Job, body: str) -> str:
    """The job's directives, and then `body`, which is Bash."""
    minutes, seconds = divmod(job.seconds, 60)
    queue = {"rscunit": site.rscunit, "rscgrp": site.rscgrp}
    limits = [",".join(f"{name}={value}" for name, value in queue.items() if value)]
    limits += [f"elapse={minutes // 60:02}:{minutes % 60:02}:{seconds:02}", f"node={job.nodes}"]
    limits += [f"{name}={value}" for name, value in site.limits.items()]
    directives = [f"-N {job_name(job.name)}", *(f'-L "{limit}"' for limit in limits if limit)]
    directives += [f'--mpi "proc={job.nodes * job.ranks_per_node}"']
    directives += [f'--mpi "max-proc-per-node={job.ranks_per_node}"']
    directives += [f"-g {site.group}"] * bool(site.group)
    directives += [f"-x {name}={value}" for name, value in site.variables.items()]
    directives += ["-j"] * site.merge_output + ["-S"] * site.statistics
    lines = ["#!/bin/bash", *(f"#PJM {directive}" for directive in directives)]
    # At the limit every process gets SIGXCPU. Wrappers inherit this trap and outlive it, so that a
    # trainer with a handler of its own can finish its checkpoint before SIGKILL.
    return "\n".join([*lines, "trap '' XCPU", body])


def log_options(site: Pjm, job: Job) -> list[str]:
    """Paths go on pjsub's command line, where they need no quoting."""
    options = ["-o", str(job.log)]
    if not site.merge_output:
        options += ["-e", f"{job.log}.err"]
    if site.statistics:
        options += ["--spath", f"{job.log}.stats"]
    return options


def mpiexec(ranks: int, log: Path) -> list[str]:
    """The words before a command that start it `ranks` times. Each rank logs to `log`.*.RANK."""
    return ["mpiexec", "-n", str(ranks), "-stdout-proc", f"{log}.out", "-stderr-proc", f"{log}.err"]
