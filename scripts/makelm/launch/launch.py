"""One launch: the workdir's lock, and the frozen plan under `launches/<id>/`."""

import logging
import os
import platform
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.errors import UserError, name_some
from makelm.files import read_json, recorded_time, write_json
from makelm.launch.jobs import JOB, Job
from makelm.locks import locked
from makelm.planning.steps import Step, digest_of
from makelm.store import unusable as marks
from makelm.store.plan import Plan
from makelm.store.store import remove
from makelm.store.trunks import trunk_folders
from makelm.store.twins import Twins

log = logging.getLogger(__name__)


def workdir_lock_path(workdir: Path) -> Path:
    return workdir / "store" / "locks" / "launch"


def make_workdir(workdir: Path) -> None:
    try:
        workdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{workdir} can't be the workdir: {error.strerror}. Choose another."
        ) from None


@contextmanager
def workdir_lock(workdir: Path, *, frees_space: bool = False) -> Iterator[None]:
    """Held for a whole launch. However that ends, it needs no unlocking."""
    path = workdir_lock_path(workdir)

    def refuse() -> None:
        raise UserError(
            f"another run is using {workdir} ({path.read_text().strip()}). "
            "Wait for it, stop it, or use another workdir."
        )

    make_workdir(workdir)
    with ExitStack() as held:
        try:
            held.enter_context(locked(path, when_busy=refuse, frees_space=frees_space))
        except OSError as error:
            raise UserError(
                f"{path} can't be locked: {error.strerror}. Choose a workdir that you may write "
                "to and that has free space."
            ) from None
        with suppress(OSError):  # A full disk must not keep `gc` out.
            path.write_text(f"process {os.getpid()} on {platform.node()}\n")
        yield


@dataclass(frozen=True)
class Launch:
    workdir: Path
    id: str

    @classmethod
    def new(cls, workdir: Path) -> "Launch":
        return cls(workdir, f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")

    @classmethod
    def at(cls, folder: Path) -> "Launch":
        folder = folder.resolve()
        return cls(folder.parents[1], folder.name)

    @property
    def relative(self) -> str:
        return f"launches/{self.id}"

    @property
    def folder(self) -> Path:
        return self.workdir / self.relative

    @property
    def plan_path(self) -> Path:
        return self.folder / "plan.json"

    @property
    def forecast_path(self) -> Path:
        return self.folder / "forecast.json"

    def receipt(self, rule: str, job: str) -> str:
        return f"{self.relative}/receipts/{rule}/{job}"

    def log(self, rule: str, job: str) -> str:
        return f"{self.relative}/logs/{rule}-{job}.log"

    def failure_path(self, job: str) -> Path:
        return self.folder / "failures" / f"{job}.json"

    def script_path(self, job: str) -> Path:
        return self.folder / "scripts" / f"{job}.sh"

    def exit_code_path(self, job: str) -> Path:
        return self.folder / "exit-codes" / job

    def write_job(self, job: Job) -> None:
        (self.folder / "jobs" / f"{job.name}.json").write_bytes(JOB.dump_json(job))

    def read_job(self, name: str) -> Job:
        return JOB.validate_json((self.folder / "jobs" / f"{name}.json").read_bytes())

    def failures(self) -> list[dict[str, Any]]:
        paths = sorted((self.folder / "failures").glob("*.json"))
        return [failure for path in paths for failure in read_json(path)]

    def freeze(self, jobs: list[Job], forecast: Any = None) -> None:
        """Write down the jobs, so that editing the study from here on doesn't reach them."""
        (self.folder / "jobs").mkdir(parents=True)
        for job in jobs:
            self.write_job(job)
        listed = {job.name: [job.rule, job.label, job.parents] for job in jobs}
        if forecast:
            write_json(self.forecast_path, forecast)
        write_json(self.plan_path, {"time": time.time(), "jobs": listed})

    def started(self) -> float:
        return recorded_time(self.plan_path)


def record_study(plan: Plan) -> None:
    """Note in the workdir which steps this study file uses, so that cleaning up spares them."""
    config = str(plan.graph.document.path)
    steps = {key: [step.kind.stage, step.name] for key, step in plan.graph.steps.items()}
    path = plan.store.root / "studies" / f"{digest_of(config)}.json"
    write_json(path, {"time": time.time(), "config": config, "steps": steps})


def make_way(plan: Plan) -> None:
    """Retire outdated steps, dependants first: a kill midway then leaves none of them orphaned.
    Then tell the jobs where to look for twins."""
    _announce_corrections(plan)
    for key in plan.redone:
        for folder in trunk_folders(plan.store, plan.graph.steps[key]):
            remove(folder)  # Its checkpoints came from the code being redone.
    for key, step in reversed(plan.graph.steps.items()):
        if key in plan.outdated and step is not plan.graph.report:
            with locked(plan.store.lock_path(step.output())):
                _retire(plan, step)
    Twins(plan.store).list_candidates(plan.todo.values(), plan.manifests)


def _announce_corrections(plan: Plan) -> None:
    """After this launch, `plan` no longer knows of them."""
    names = defaultdict(list)
    for key, doubt in plan.doubts.items():
        if key in plan.outdated and doubt.origin.key == key != plan.graph.report.key:
            names[str(doubt)].append(doubt.origin.name)
    for matter, listed in names.items():
        log.warning("Warning: stored results are redone (%s): %s", matter, name_some(listed, 20))


def _retire(plan: Plan, step: Step) -> None:
    key, folder = step.key, plan.store.folder(step.output())
    reason, doubt = plan.outdated[key], plan.doubts.get(key)
    marks.clear_mark(folder, marks.WAITING)
    if key in plan.waiting:
        marks.write_mark(folder, marks.WAITING, reason)
    elif key in plan.redone and key in plan.manifests:
        marks.write_mark(folder, marks.REDO, reason)
    plan.store.retire(step.output())
    if key in plan.redone:
        marks.write_mark(folder, marks.REDO, reason)
    if doubt and doubt.origin is step:
        marks.write_mark(folder, marks.WRONG, str(doubt))
