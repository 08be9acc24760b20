"""Calls pjsub, pjstat and pjdel, and reads their answers."""

import hashlib
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from makelm.errors import UserError
from makelm.files import write_text
from makelm.launch.pjm.script import Job, Pjm, job_name, log_options, render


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


def save_script(text: str, job: Job) -> Path:
    """Beside the log, named by its content so that no later job replaces a queued job's script."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    path = job.log.absolute().with_name(f"{job_name(job.name)}-{digest}.sh")
    write_text(path, text)
    return path


def submit(site: Pjm, job: Job, body: str) -> str:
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
            trouble = f"pjstat: {answer.strip()[-300:]}"
    # An unknown id may be an error too, so only a failing plain listing means an outage.
    is_down = trouble and _call("pjstat")[0]
    return Status(State.UNKNOWN if is_down else State.UNLISTED, trouble)


def check_reachable() -> None:
    code, answer = _call("pjstat")
    if code:
        raise UserError(f"pjstat failed: {answer.strip()[-300:]}")


def live(job_ids: Collection[str]) -> set[str]:
    """Those that wait or run."""
    found = {job_id: status(job_id) for job_id in job_ids}
    for answer in found.values():
        if answer.state is State.UNKNOWN:
            raise UserError(f"{answer.detail}. Try again when PJM answers.")
    return {job_id for job_id, answer in found.items() if answer.state.live}


def read_row(row: Sequence[str]) -> Status:
    """Read the columns JOB_ID, ST, EC, PC and SN. A state that is new to us counts as running."""
    if len(row) != 5:
        raise UserError(
            f"pjstat printed '{' '.join(row)}' where a job's id, ST, EC, PC and SN were due. "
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
    """Ask PJM to delete jobs, which takes a moment. Those that have ended already are no error."""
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
            raise UserError(f"'{job_id}' is no PJM job id, which is a number.")


def _call(program: str, *arguments: str) -> tuple[int, str]:
    if not shutil.which(program):
        raise UserError(f"{program} is not on PATH. Use this profile on a PJM login node.")
    result = subprocess.run(
        [program, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    return result.returncode, f"{result.stdout}\n{result.stderr}"
