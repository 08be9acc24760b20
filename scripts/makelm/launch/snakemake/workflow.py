"""What the Snakefile and the rules ask for: the missing jobs, with their commands and resources.

Store files are never Snakemake's inputs or outputs, since it deletes outputs of failed jobs and
reruns all that follows a rebuilt input. A job's output is a receipt in the launch's folder.
"""

import atexit
import functools
import json
import logging
import math
import os
import shlex
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from makelm.assets import default_study
from makelm.config.settings import as_list
from makelm.errors import UserError, suggest
from makelm.launch.config_checks import check_model_configs
from makelm.launch.gpus import GpuGroups, command_prefix
from makelm.launch.jobs import Capacity, Job, make_jobs, requests
from makelm.launch.launch import Launch, make_way, record_study, workdir_lock
from makelm.launch.memory_limits import enforce_memory_limits
from makelm.launch.messages import show_failures, show_results
from makelm.launch.profile import Profile, check_profile, read_profile
from makelm.launch.schedulers import slurm
from makelm.launch.schedulers.submitted import announce_recorded, await_earlier_jobs
from makelm.launch.site import check_scheduler, find_gpus, prepare_site
from makelm.launch.snakemake.executors import supervise
from makelm.launch.snakemake.quiet import hide_job_errors
from makelm.launch.snakemake.supervisor import Supervisor
from makelm.launch.snakemake.termination import Termination
from makelm.planning.graph import build_graph
from makelm.planning.steps import STAGES
from makelm.store.plan import Plan, make_plan
from makelm.store.store import Store
from makelm.units import counted

log = logging.getLogger(__name__)

_OPTIONS = ("workdir", "redo", "only", "fail_fast")
_INTERRUPTED = 130
# Never closed: the workdir's lock lasts as long as the process.
_held = ExitStack()

Forecaster = Callable[[Plan, Profile, list[Job], Capacity], Any]
"""Gives what a launch stores for telling the time left."""
Display = Callable[[Store, Path], AbstractContextManager[object]]
"""Shows the progress of the study in that file, while it is entered."""


class Workflow:
    """The jobs of one launch, as Snakemake's rules see them."""

    def __init__(
        self, launch: Launch, jobs: list[Job], profile: Profile, groups: GpuGroups
    ) -> None:
        self._launch, self._profile, self._groups = launch, profile, groups
        self._jobs = {job.name: job for job in jobs}
        self.supervisor: Supervisor | None = None
        self.display: AbstractContextManager[object] | None = None
        self._showing = ExitStack()
        self.workdir = str(launch.workdir)
        self.receipt = lambda rule: launch.receipt(rule, "{job}")
        self.log = lambda rule: launch.log(rule, "{job}")
        self.targets = [self._receipt_of(job.name) for job in jobs[-1:]]
        self.threads = self._lookup(lambda job: job.resources.threads * job.resources.local_ranks)
        self.command = self._lookup(self._command)
        self.steps = self._lookup(lambda job: job.label)
        self.units_per_gpu = math.lcm(*(job.resources.jobs_per_gpu for job in jobs))
        """Snakemake counts whole numbers, so its `gpu` is a part that divides every job's share."""
        asked = {job.name: self._asked(job) for job in jobs}
        # A resource that no job names is left to Snakemake's default-resources.
        self.resources: dict[str, Any] = {
            name: self._lookup(lambda job, name=name: asked[job.name].get(name))
            for name in sorted({name for resources in asked.values() for name in resources})
        }
        if "mpi" in self.resources:
            self.resources["cpus_per_task"] = self._cpus_per_task

    def parents(self, wildcards: Any) -> list[str]:
        return [self._receipt_of(name) for name in self._jobs[wildcards.job].parents]

    def started(self, workflow: Any) -> None:
        # --until has chosen its jobs by now. Left on, it would stop at the first of a rule's jobs
        # where one follows another, as in a start from MNLI.
        workflow.dag.untilrules.clear()
        if self.display:
            atexit.register(self._showing.close)
            self._showing.enter_context(self.display)

    def succeeded(self) -> None:
        self._finish()
        last = [self._launch.workdir / self._receipt_of(name) for name in list(self._jobs)[-1:]]
        if not (supervisor := self.supervisor):
            return
        given_up, report = supervisor.given_up, next(reversed(self._jobs.values())).steps[0]
        is_reported = last[0].exists() and report.key not in given_up.failed
        if is_reported:
            show_results(self._launch.workdir)
        if given_up:
            is_bad_input = show_failures(self._launch, len(given_up.blocked), reported=is_reported)
            sys.exit(2 if is_bad_input else 1)

    def failed(self) -> None:
        self._finish()
        if supervisor := self.supervisor:
            ending = supervisor.termination.exit_code
            if ending:
                announce_recorded(self._launch.workdir)
            if ending or supervisor.interrupted:
                log.info("Stopped. Saved work is kept: the same command goes on from here.")
                sys.exit(ending or _INTERRUPTED)
        sys.exit(2 if show_failures(self._launch) else 1)

    def _finish(self) -> None:
        self._showing.close()
        # Snakemake's rate limiter leaves a timer, which would delay the exit by a second.
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.cancel()

    def _asked(self, job: Job) -> dict[str, int | str]:
        resources = job.resources
        asked: dict[str, int | str] = {
            "mem_mb": resources.memory_mb,
            "runtime": math.ceil(resources.time_seconds / 60),
        }
        if self._profile.scheduler == "slurm":
            return asked | slurm.plugin_resources(self._profile.slurm_request(resources))
        units = resources.gpus * self.units_per_gpu // resources.jobs_per_gpu
        return asked | ({"gpu": units} if units else {})

    def _cpus_per_task(self, wildcards: Any, threads: int) -> int | None:
        resources = self._jobs[wildcards.job].resources
        return max(1, threads // resources.local_ranks) if resources.nodes > 1 else None

    def _command(self, job: Job) -> str:
        words = ["bash", str(self._launch.script_path(job.name))]
        if self._groups and (gpus := job.resources.gpus):
            words[:0] = command_prefix(self._groups, gpus, job.resources.jobs_per_gpu)
        return shlex.join(words)

    def _receipt_of(self, name: str) -> str:
        return self._launch.receipt(self._jobs[name].rule, name)

    def _lookup(self, value_of: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda wildcards: value_of(self._jobs[wildcards.job])


def open_workflow(workflow: Any, forecaster: Forecaster, display: Display) -> Workflow:
    """Plan the study, and check that the profile can run it. `workflow` is Snakemake's."""
    _log_to_stderr()
    if _is_quiet(workflow):
        # --quiet leaves in a line or two for each turn of the scheduler.
        logging.getLogger("snakemake.logging").setLevel(logging.WARNING)
        hide_job_errors()
    try:
        return _plan(workflow, forecaster, display)
    except UserError as error:
        print(f"makelm: {error}", file=sys.stderr, flush=True)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _is_quiet(workflow: Any) -> bool:
    """Whether Snakemake leaves it to makelm to say how the run goes, as under `makelm run`."""
    return any(level.name == "PROGRESS" for level in workflow.output_settings.quiet or ())


def _plan(workflow: Any, forecaster: Forecaster, display: Display) -> Workflow:
    termination = Termination()
    termination.handle_sigterm()
    options = _options(workflow)
    workdir = Path(str(options.get("workdir", "."))).expanduser().resolve()
    if workflow.overwrite_workdir and workdir != Path.cwd():
        raise UserError("--directory and the workdir differ. Give only the workdir.")
    profile = _read_profile()
    graph = build_graph(Path(options["study"]), workdir)
    for name in profile.unused_resources(graph):
        log.warning("Warning: the profile has resources for '%s', which this study lacks.", name)
    # True also for --dag, --summary and the like, none of which runs a job.
    only_looking = workflow.output_settings.dryrun or _only_prints()
    if not only_looking:
        _held.enter_context(workdir_lock(workdir))
        await_earlier_jobs(workdir)
    only = list(map(str, as_list(options.get("only", []))))
    plan = make_plan(graph, Store(workdir), _redo(options), only)
    check_profile(plan, profile)
    check_model_configs(plan)
    if not only_looking:
        enforce_memory_limits(plan, profile, _arguments().until or ())
    asked = requests(plan, profile)
    groups = [] if only_looking else find_gpus(profile, asked)
    capacity = _capacity(workflow, profile, groups)
    jobs = make_jobs(plan, profile, capacity)
    launch = Launch.new(workdir)
    opened = Workflow(launch, jobs, profile, groups)
    if only_looking:
        return opened
    if not jobs:
        record_study(plan)
        log.info("Nothing to run: every step is stored.")
        show_results(workdir)
        return opened
    check_scheduler(profile, asked)
    site = prepare_site(profile, workdir, groups)
    if groups:
        workflow.register_resource("gpu", sum(map(len, groups)) * opened.units_per_gpu)
    log.info(
        "%d of %d steps to run, in %s.", len(plan.todo), len(graph.steps), counted(len(jobs), "job")
    )
    if plan.left_out:
        log.info("--only leaves out %s for a later run.", counted(len(plan.left_out), "step"))
    # Under --until, Snakemake alone knows which of the jobs will run.
    forecast = None if _arguments().until else forecaster(plan, profile, jobs, capacity)
    record_study(plan)
    make_way(plan)
    launch.freeze(jobs, forecast)
    if _is_quiet(workflow):
        opened.display = display(plan.store, graph.document.path)
    opened.supervisor = Supervisor(
        site, launch, jobs, termination, fail_fast=bool(options.get("fail_fast"))
    )
    supervise(opened.supervisor)
    return opened


def _options(workflow: Any) -> dict[str, Any]:
    """The study file, workdir and stages to redo: from `makelm run`, or Snakemake's own flags."""
    given = dict(workflow.config_settings.config or {})
    for name in given.keys() - set(_OPTIONS):
        raise UserError(
            f"--config takes no '{name}'; edit the study file. {suggest(name, _OPTIONS)}"
        )
    # The Snakefile has no `configfile:`, which would merge the default study into the user's.
    files = workflow.overwrite_configfiles or []
    if len(files) > 1:
        raise UserError("a study is one file. Give --configfile once.")
    from_makelm = json.loads(os.environ.pop("MAKELM_RUN", "{}"))
    return {
        "study": default_study(),
        **from_makelm,
        **given,
        **({"study": files[0]} if files else {}),
    }


def _redo(options: dict[str, Any]) -> list[str]:
    stages = [name for item in as_list(options.get("redo", [])) for name in str(item).split(",")]
    for name in stages:
        if name not in STAGES:
            raise UserError(f"there is no stage '{name}' to redo. {suggest(name, STAGES)}")
    return stages


@functools.cache
def _arguments() -> Any:
    from snakemake.cli import get_argument_parser

    return get_argument_parser().parse_known_args(sys.argv[1:])[0]


def _only_prints() -> bool:
    flags = ("dag", "rulegraph", "filegraph", "d3dag", "summary", "detailed_summary", "lint")
    arguments = _arguments()
    return any(
        getattr(arguments, flag, None) for flag in (*flags, "list_rules", "list_target_rules")
    )


def _read_profile() -> Profile:
    names = ("executor", "slurm_array_jobs", "groups", "immediate_submit")
    given = {flag.replace("_", "-"): getattr(_arguments(), flag, None) for flag in names}
    # A plugin's flag that is not given holds a placeholder object.
    kinds = (str, list, bool)
    flags = {key: value for key, value in given.items() if value and isinstance(value, kinds)}
    return read_profile(_profile_folder(), flags)


def _profile_folder() -> Path | None:
    from snakemake.cli import get_profile_dir

    names = [name for name in _arguments().profile or [] if name != "none"]
    found = get_profile_dir(names[-1]) if names else None
    if names and not found:
        # --directory has changed the folder that a relative path started from.
        raise UserError(f"with --directory, give the profile '{names[-1]}' as an absolute path.")
    return Path(found[0]).resolve() if found else None


def _capacity(workflow: Any, profile: Profile, groups: GpuGroups) -> Capacity:
    settings = workflow.resource_settings
    if profile.scheduler != "local":
        return Capacity(settings.nodes or 1, is_cluster=True)
    cores = settings.cores if isinstance(settings.cores, int) else None
    return Capacity(int(cores or settings.nodes or 1), gpu_groups=groups)


def _log_to_stderr() -> None:
    logger = logging.getLogger("makelm")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [logging.StreamHandler()]
