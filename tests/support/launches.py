"""A launch's files as `makelm run` leaves them, without Snakemake."""

from makelm.launch.jobs import Capacity, make_jobs
from makelm.launch.launch import Launch, record_study
from makelm.launch.profile import read_profile
from makelm.store.execute import Executor
from makelm.store.store import Store


def run_step(workdir, step):
    Executor(Store(workdir)).run(step)


def freeze(project):
    """Returns the launch, and its jobs."""
    plan = project.plan()
    record_study(plan)
    launch, jobs = Launch.new(plan.store.workdir), make_jobs(plan, read_profile(None), Capacity(1))
    launch.freeze(jobs)
    return launch, jobs
