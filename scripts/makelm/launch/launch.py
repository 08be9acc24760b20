"""One launch: the workdir's lock, and the frozen plan under `launches/<id>/`."""

import os
import platform
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import locked, read_json, write_json
from makelm.launch.jobs import JOB, Job
from makelm.store.plan import Plan
from makelm.study.steps import digest_of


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
def workdir_lock(workdir: Path) -> Iterator[None]:
    """Held for a whole launch, and gone with its process however that ends."""
    path = workdir_lock_path(workdir)

    def refuse() -> None:
        raise UserError(
            f"another run is using {workdir} ({path.read_text().strip()}). "
            "Wait for it, stop it, or use another workdir."
        )

    make_workdir(workdir)
    with ExitStack() as held:
        try:
            held.enter_context(locked(path, when_busy=refuse))
        except OSError as error:
            raise UserError(
                f"{path} can't be locked: {error.strerror}. Choose a workdir that you may write "
                "to, on a file system with flock."
            ) from None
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

    def read_job(self, name: str) -> Job:
        return JOB.validate_json((self.folder / "jobs" / f"{name}.json").read_bytes())

    def failures(self) -> list[dict[str, Any]]:
        paths = sorted((self.folder / "failures").glob("*.json"))
        return [failure for path in paths for failure in read_json(path)]

    def freeze(self, jobs: list[Job]) -> None:
        """Write down the jobs, so that editing the study from here on doesn't reach them."""
        (self.folder / "jobs").mkdir(parents=True)
        for job in jobs:
            (self.folder / "jobs" / f"{job.name}.json").write_bytes(JOB.dump_json(job))
        listed = {job.name: [job.rule, job.label, job.parents] for job in jobs}
        write_json(self.plan_path, {"jobs": listed})


def record_study(plan: Plan) -> None:
    """Note in the workdir which steps this study file uses, so that cleaning up spares them."""
    config = str(plan.graph.document.path)
    steps = {key: [step.kind.stage, step.name] for key, step in plan.graph.steps.items()}
    path = plan.store.root / "studies" / f"{digest_of(config)}.json"
    write_json(path, {"config": config, "steps": steps})


def make_way(plan: Plan) -> None:
    """Retire outdated steps, dependants first: a kill midway then leaves none of them orphaned."""
    for key, step in reversed(plan.graph.steps.items()):
        if key in plan.outdated and step is not plan.graph.report:
            with locked(plan.store.lock_path(step.output())):
                plan.store.retire(step.output())
