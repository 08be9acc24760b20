"""Fujitsu's PJM scheduler, as on Fugaku: settings, job scripts, pjsub, pjstat and pjdel."""

import hashlib
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator

from makelm.config.resources import Resources
from makelm.config.settings import OneOrMore, Settings
from makelm.errors import UserError
from makelm.files import write_text
from makelm.spelling import ending, quoted

SUBMIT, QUERY, CANCEL = "pjsub", "pjstat", "pjdel"
# How PJM unquotes `#PJM` lines is undocumented, so they hold only what needs no escaping.
_PLAIN = r"[A-Za-z0-9_.:/@+=-]+"


def _plain(value: str) -> str:
    if not re.fullmatch(_PLAIN, value) or value.startswith("-"):
        raise ValueError(
            f"{quoted(value, 200)} can't stand in a #PJM line. Use letters, digits and "
            "_.:/@+=- only, or pass it through `args`"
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
class JobRequest:
    name: str
    seconds: int
    log: Path
    """Gets the job's output; `.stats` and `.err` files lie beside it. `%j` is the job id."""
    nodes: int = 1
    ranks_per_node: int = 1

    @classmethod
    def of(cls, name: str, resources: Resources, log: Path) -> Self:
        return cls(name, resources.time_seconds, log, resources.nodes, resources.local_ranks)


def job_name(name: str) -> str:
    """At most 63 of PJM's characters, starting with a letter."""
    name = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    return (name if name[:1].isalpha() else f"j{name}")[:63]


def render(site: Pjm, job: JobRequest, body: str) -> str:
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


def log_options(site: Pjm, job: JobRequest) -> list[str]:
    """Paths go on pjsub's command line, where they need no quoting."""
    options = ["-o", str(job.log)]
    if not site.merge_output:
        options += ["-e", f"{job.log}.err"]
    if site.statistics:
        options += ["--spath", f"{job.log}.stats"]
    return options


def mpiexec(ranks: int, log: Path) -> list[str]:
    """The prefix that starts a command `ranks` times. Each rank logs to `log`.*.RANK."""
    return ["mpiexec", "-n", str(ranks), "-stdout-proc", f"{log}.out", "-stderr-proc", f"{log}.err"]


class State(Enum):
    WAITING = "is waiting"
    HELD = "is held: release it with pjrls, or delete it with pjdel"
    RUNNING = "is running"
    UNLISTED = "is in neither of pjstat's lists"
    UNKNOWN = "could not be asked about"
    SUCCEEDED = "succeeded"
    TIMED_OUT = "reached its time limit"
    PREEMPTED = "was preempted"
    NODE_FAILED = "lost a node"
    CANCELLED = "was cancelled"
    REJECTED = "was rejected"
    FAILED = "failed"

    @property
    def live(self) -> bool:
        return self in (State.WAITING, State.HELD, State.RUNNING)


@dataclass(frozen=True)
class Status:
    state: State
    detail: str = ""

    def __str__(self) -> str:
        return self.state.value + (f" ({self.detail})" if self.detail else "")


# States and end codes (PC) are those of RIKEN's Fugaku user guide, version 1.52.
_STATES = {"ACC": State.WAITING, "QUE": State.WAITING, "HLD": State.HELD}
_STATES |= {"CCL": State.CANCELLED, "RJT": State.REJECTED, "ERR": State.FAILED}
_END_STATES = {"1": State.CANCELLED, "2": State.REJECTED, "11": State.TIMED_OUT}
_END_STATES |= {"18": State.PREEMPTED, "20": State.NODE_FAILED}
_CAUSES = {"12": "memory limit", "13": "disk limit", "16": "folder or log path inaccessible"}
_CAUSES |= {"21": "the shell failed", "23": "out of memory"}


def save_script(text: str, job: JobRequest) -> Path:
    """Save it beside the log, named by its content so that no later job replaces it."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    path = job.log.absolute().with_name(f"{job_name(job.name)}-{digest}.sh")
    write_text(path, text)
    return path


def submit(site: Pjm, job: JobRequest, body: str) -> str:
    """Submit Bash code, to run in the current folder, and return the job id."""
    script = save_script(render(site, job, body), job)
    _, answer = _call("pjsub", *log_options(site, job), *site.args, str(script))
    # pjsub's exit status on errors is undocumented: only this line proves a submission.
    if accepted := re.search(r"PJM 0000 pjsub Job (\d+) submitted", answer):
        return accepted[1]
    raise UserError(
        f"pjsub refused {script}: {answer.strip() or 'it gave no reason.'}\n"
        "Check `pjm` and `resources` in the profile; `pjacl` shows the site's limits."
    )


def status(job_id: str, history_days: int = 3) -> Status:
    """Ask once. A job in state ERR is deleted, since it would stay in the queue for ever."""
    _check_ids([job_id])
    trouble = ""
    # The live list first: a job that ends between the two calls is then found in the history.
    for history in ([], ["-H", f"day={history_days}"]):
        code, answer = _call("pjstat", *history, "-v", "--choose", "jid,st,ec,pc,sn", job_id)
        rows = [row for row in map(str.split, answer.splitlines()) if row[:1] == [job_id]]
        if rows:
            if rows[-1][1:2] == ["ERR"]:
                _call("pjdel", job_id)
            return read_row(rows[-1])
        if code:
            trouble = f"pjstat: {ending(answer, 300)}"
    # An unknown id may be an error too, so only a failing plain listing means an outage.
    is_down = trouble and _call("pjstat")[0]
    return Status(State.UNKNOWN if is_down else State.UNLISTED, trouble)


def user_has_jobs() -> bool:
    code, answer = _call("pjstat")
    if code:
        raise UserError(f"pjstat failed: {ending(answer, 300)}")
    return bool(re.search(r"^\d+\s+\S*[A-Za-z]", answer, re.MULTILINE))


def live(job_ids: Collection[str]) -> set[str]:
    """The pending or running jobs among these."""
    found = {job_id: status(job_id) for job_id in job_ids}
    for answer in found.values():
        if answer.state is State.UNKNOWN:
            raise UserError(f"{answer.detail}. Try again when PJM answers.")
    return {job_id for job_id, answer in found.items() if answer.state.live}


def read_row(row: Sequence[str]) -> Status:
    """Read the columns JOB_ID, ST, EC, PC and SN. A state that is new to us counts as running."""
    if len(row) != 5:
        raise UserError(
            f"pjstat printed '{' '.join(row)}' where a job's id, ST, EC, PC and SN were expected. "
            "Ask the site to show these items: without them a time-out looks like a success."
        )
    _, name, exit_code, end_code, signal = row
    if name != "EXT":
        return Status(_STATES.get(name, State.RUNNING), f"ST {name}")
    detail = f"exit code {exit_code}, PC {end_code}"
    if end_code in _CAUSES:
        detail += f": {_CAUSES[end_code]}"
    if signal not in ("0", "-"):
        detail += f", signal {signal}"
    elif exit_code == end_code == "0":
        return Status(State.SUCCEEDED)
    return Status(_END_STATES.get(end_code, State.FAILED), detail)


def cancel(job_ids: Collection[str]) -> None:
    """Ask PJM to delete jobs, which takes a moment. Jobs that have ended are ignored."""
    if not job_ids:
        return
    _check_ids(job_ids)
    _, answer = _call("pjdel", *job_ids)
    accepted = re.findall(r"PJM 0100 pjdel Accepted job (\d+)", answer)
    for job_id in job_ids:
        if job_id not in accepted and ((s := status(job_id).state).live or s is State.UNKNOWN):
            raise UserError(f"pjdel did not delete job {job_id}: {answer.strip()}")


def _check_ids(job_ids: Collection[str]) -> None:
    for job_id in job_ids:
        if not re.fullmatch(r"[0-9]+", job_id):
            raise UserError(f"'{job_id}' is not a PJM job id, which is a number.")


def _call(program: str, *arguments: str) -> tuple[int, str]:
    if not shutil.which(program):
        raise UserError(f"{program} is not on PATH. Use this profile on a PJM login node.")
    command = [program, *arguments]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    return result.returncode, f"{result.stdout}\n{result.stderr}"
