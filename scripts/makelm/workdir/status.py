"""How far a study has come: each step is done, running, queued, failed or not started."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from makelm.files import read_json
from makelm.planning.graph import build_graph
from makelm.planning.steps import Stored
from makelm.store.store import DIVERGED, FAILURE, LOG, MANIFEST, PROGRESS, Store
from makelm.store.studies import study_records
from makelm.store.unusable import recorded_damage
from makelm.units import format_duration
from makelm.workdir.activity import (
    ClusterJob,
    cluster_jobs,
    is_running,
    jobs_of,
    launcher,
    launches,
)

STATES = ("done", "running", "queued", "failed", "stopped", "not started")


@dataclass
class StepStatus:
    stage: str
    name: str
    key: str
    state: str
    detail: str = ""
    """Why it failed, diverged or was set aside."""
    log: str | None = None
    progress: dict[str, Any] = field(default_factory=dict)
    """While it trains: `step`, `total_steps`, `loss`, `seconds_left` and more."""

    def describe_progress(self) -> str:
        point = self.progress
        total = f"/{point['total_steps']}" if point["total_steps"] else ""
        left = format_duration(point["seconds_left"])
        return f"step {point['step']}{total}, loss {point['loss']:.3f}, {left} left"


@dataclass(frozen=True)
class Status:
    study: str
    launcher: str | None
    cluster_jobs: list[ClusterJob]
    steps: list[StepStatus]


def read_status(store: Store, config: Path | None) -> Status:
    """Of the study as it was last launched; without `config`, of the last study to run."""
    records = study_records(store)
    own = [r for r in records if config is None or r.config.resolve() == config.resolve()]
    if own:
        config, steps = own[-1].config, own[-1].steps
    else:
        config = config or Path("config.yaml").absolute()
        planned = build_graph(config, store.workdir).steps.values()
        steps = {Stored(step.kind.stage, step.key): step.name for step in planned}
    holder = launcher(store)
    reader = _Reader(store, is_active=holder is not None)
    found = [reader.status(step, name) for step, name in steps.items()]
    if all(step.state == "done" for step in found if step.stage == "report"):
        # What is missing from a finished study is not needed, or another study's business.
        found = [step for step in found if step.state != "not started" or step.detail]
    return Status(str(config), holder, cluster_jobs(store), found)


class _Reader:
    def __init__(self, store: Store, *, is_active: bool) -> None:
        self._store = store
        self._logs: dict[str, Path] = {}
        self._failures: dict[str, str] = {}
        self._launched, self._is_active = 0.0, is_active
        for launch in launches(store)[-1:]:
            self._launched = launch.started()
            for job in sorted(jobs_of(launch), key=lambda job: job.part is None):
                log = launch.workdir / launch.log(job.rule, job.name)
                path = launch.failure_path(job.name)
                failures = read_json(path) if path.exists() else []
                messages = {failure["step"]: failure["message"] for failure in failures}
                for step in job.steps:
                    if step.key not in self._failures:
                        self._logs[step.key] = log
                    if step.name in messages:
                        self._failures[step.key] = messages[step.name]

    def status(self, step: Stored, name: str) -> StepStatus:
        folder = self._store.folder(step)
        status = StepStatus(step.stage, name, step.key, "done")
        if self._is_done(step):
            reason = _read(folder / DIVERGED)
            status.detail = reason and f"diverged: {reason}"
            return status
        logs = [self._logs.get(step.key), folder / LOG]
        status.log = next((str(log) for log in logs if log and log.exists()), None)
        is_queued = self._is_active and step.key in self._logs
        if is_running(self._store, step):
            status.state, status.progress = "running", _progress(folder)
        elif self._is_done(step):
            status.log = None  # It ended just now.
        elif failure := self._failure(step, is_queued):
            status.state, status.detail = "failed", failure
        elif is_queued:
            status.state = "queued"
        elif damage := recorded_damage(self._store, step):
            status.state, status.detail = "not started", f"damaged: {damage}"
        elif (folder / LOG).exists() and step.stage != "report":
            status.state, status.progress = "stopped", _progress(folder)
        else:
            status.state = "not started"
        return status

    def _is_done(self, step: Stored) -> bool:
        try:
            written = (self._store.folder(step) / MANIFEST).stat().st_mtime
        except FileNotFoundError:
            return False
        # A report stays in place until its launch writes it anew.
        return step.stage != "report" or step.key not in self._logs or written >= self._launched

    def _failure(self, step: Stored, is_queued: bool) -> str | None:
        if step.key in self._failures:
            return self._failures[step.key]
        path = self._store.folder(step) / FAILURE
        try:
            if is_queued and path.stat().st_mtime < self._launched:
                return None  # From an earlier launch; this one will try again.
        except FileNotFoundError:
            return None
        text = _read(path)
        return text.splitlines()[-1] if text.startswith("Traceback") else text


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except FileNotFoundError:
        return ""


def _progress(folder: Path) -> dict[str, Any]:
    try:
        return dict(read_json(folder / PROGRESS))
    except (OSError, ValueError):
        return {}
