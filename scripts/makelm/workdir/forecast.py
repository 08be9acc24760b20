"""The time that a launch has left: the plan's estimates, corrected by how its steps really go."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from makelm.cost.speeds import count_devices
from makelm.launch.jobs import Capacity, Job
from makelm.launch.launch import Launch
from makelm.launch.profile import Profile
from makelm.planning.steps import Stage, Step, Stored
from makelm.store.plan import Plan
from makelm.store.store import PROGRESS, Store
from makelm.units import counted, format_duration
from makelm.workdir.estimate import Estimate, estimate_cost
from makelm.workdir.status import StepStatus

log = logging.getLogger(__name__)

# Loading torch and transformers, or only makelm.
_MODEL_START_SECONDS, _START_SECONDS = 6.0, 1.0
# The estimates weigh as much as a measurement of this length, since short steps are noisy.
_PRIOR_SECONDS = 5.0


@dataclass(frozen=True)
class StepForecast:
    stage: Stage
    key: str
    seconds: float | None
    from_scratch: bool
    """Otherwise its clock includes earlier work, and says nothing of the estimate."""


@dataclass(frozen=True)
class JobForecast:
    rule: str
    parents: list[str]
    share: float
    """Of what can run at once."""
    start_seconds: float
    steps: list[StepForecast]


@dataclass(frozen=True)
class Forecast:
    jobs: dict[str, JobForecast]
    """Parents first."""
    is_cluster: bool


_FORECAST = TypeAdapter(Forecast)


def make_forecast(plan: Plan, profile: Profile, jobs: list[Job], capacity: Capacity) -> Any:
    """As JSON data, for the launch to store."""
    try:
        estimates = estimate_cost(plan, profile).steps
    except Exception:  # A run must not fail for want of an estimate.
        log.debug("The cost can't be estimated.", exc_info=True)
        estimates = {}
    in_parts = {job.steps[0].key for job in jobs if job.part}

    def of_step(job: Job, step: Step) -> StepForecast:
        estimate = estimates.get(step.key)
        seconds = _seconds(job, step, estimate)
        if seconds and step.key in in_parts:
            seconds = seconds / job.part[1] if job.part else 0.0
        has_begun = (plan.store.folder(step.output()) / PROGRESS).exists()
        inherits = estimate and estimate.inherited_tokens
        is_whole = not (has_begun or inherits or step.key in in_parts)
        return StepForecast(step.kind.stage, step.key, seconds, is_whole)

    def of_job(job: Job) -> JobForecast:
        kind = job.steps[0].kind
        start = (
            _MODEL_START_SECONDS if kind.distributed or kind.stage == "report" else _START_SECONDS
        )
        steps = [of_step(job, step) for step in job.steps]
        return JobForecast(job.rule, job.parents, 1 / capacity.slots(job.resources), start, steps)

    forecast = Forecast({job.name: of_job(job) for job in jobs}, capacity.is_cluster)
    return _FORECAST.dump_python(forecast, mode="json")


def _seconds(job: Job, step: Step, estimate: Estimate | None) -> float | None:
    if not step.kind.distributed:
        return None if step.kind.stage in ("download", "preprocess") else 0.0
    if estimate is None or estimate.device_hours is None:
        return None
    scale = 3600 / (count_devices(job.resources) or 1)
    # The measured overhead includes loading the libraries, which a job does only once.
    loading = min(scale * estimate.overhead_hours, _MODEL_START_SECONDS)
    return scale * estimate.device_hours - loading


@dataclass(frozen=True)
class TimeLeft:
    seconds: float
    num_unknown: int
    """Steps that have no estimate, and that none of their kind has finished before."""
    is_cluster: bool

    def __str__(self) -> str:
        missing = [counted(self.num_unknown, "step")] * bool(self.num_unknown)
        missing += ["time in the queue"] * self.is_cluster
        caveat = f", not counting {' and '.join(missing)}" if missing else ""
        return f"about {format_duration(self.seconds)} left{caveat}"


class Clock:
    def __init__(self, store: Store, forecast: Forecast) -> None:
        self._store, self._forecast = store, forecast
        self._finished: dict[str, float | None] = {}

    @classmethod
    def of(cls, store: Store, launch: Launch) -> "Clock | None":
        try:
            return cls(store, _FORECAST.validate_json(launch.forecast_path.read_bytes()))
        except (OSError, ValueError):
            return None

    def time_left(self, steps: Mapping[str, StepStatus]) -> TimeLeft:
        """The longest chain of jobs, or all their work spread over the slots if that is longer."""
        ratios, means = self._measure(steps)
        ends: dict[str, float] = {}
        work, unknown = 0.0, set()
        for name, job in self._forecast.jobs.items():
            known = [(step, steps[step.key]) for step in job.steps if step.key in steps]
            is_waiting = {status.state for _, status in known} == {"queued"}
            seconds = job.start_seconds * is_waiting
            for step, status in known:
                if status.state not in ("running", "queued"):
                    continue
                if status.progress:
                    seconds += status.progress["seconds_left"]
                elif step.seconds is not None:
                    seconds += step.seconds * ratios.get(job.rule, ratios[""])
                elif job.rule in means:
                    seconds += means[job.rule]
                else:
                    unknown.add(step.key)
            ends[name] = seconds + max((ends[parent] for parent in job.parents), default=0)
            work += seconds * job.share
        return TimeLeft(max(work, *ends.values()), len(unknown), self._forecast.is_cluster)

    def _measure(
        self, steps: Mapping[str, StepStatus]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """By rule: real over estimated time, under "" for all rules; and a step's mean time."""
        times = defaultdict(list)
        real_sums: dict[str, float] = defaultdict(float)
        estimated_sums: dict[str, float] = defaultdict(float)
        for job in self._forecast.jobs.values():
            for step in job.steps:
                status = steps.get(step.key)
                if status and step.from_scratch and (seconds := self._real(job, step, status)):
                    times[job.rule].append(seconds)
                    for rule in (job.rule, "") if step.seconds else ():
                        real_sums[rule] += seconds
                        estimated_sums[rule] += step.seconds or 0
        ratios = {
            rule: (real_sums[rule] + _PRIOR_SECONDS) / (estimated_sums[rule] + _PRIOR_SECONDS)
            for rule in {"", *real_sums}
        }
        return ratios, {rule: fmean(own) for rule, own in times.items()}

    def _real(self, job: JobForecast, step: StepForecast, status: StepStatus) -> float | None:
        """How long the step took, or is going to take."""
        if status.state == "running" and status.progress:
            return float(status.progress["seconds"] + status.progress["seconds_left"])
        if status.state == "done" and step.key not in self._finished:
            manifest = self._store.manifest(Stored(step.stage, step.key))
            seconds = None
            if manifest and not manifest.reused_from and manifest.status != "diverged":
                # A job's first step also loads the libraries.
                loading = job.start_seconds * (step is job.steps[0])
                trained = manifest.measurements.get("train_seconds", 0)
                seconds = max(manifest.seconds - loading, min(trained, manifest.seconds), 0.01)
            self._finished[step.key] = seconds
        return self._finished.get(step.key)
