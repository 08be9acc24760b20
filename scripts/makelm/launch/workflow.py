"""What the Snakefile and the rules ask for: the missing jobs, with their commands and resources.

Store files are never Snakemake's inputs or outputs, since it deletes outputs of failed jobs and
reruns all that follows a rebuilt input. A job's output is a receipt in the launch's folder.
"""

import functools
import json
import logging
import math
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from makelm.assets import default_study
from makelm.errors import UserError, suggest
from makelm.launch.jobs import Job, make_jobs
from makelm.launch.launch import FROZEN_KEY, Launch, make_way, record_study, workdir_lock
from makelm.launch.messages import show_failures, show_results
from makelm.launch.profile import Profile, read_profile
from makelm.store.plan import make_plan
from makelm.store.store import Store
from makelm.study.builder import build_graph
from makelm.study.settings import as_list
from makelm.study.steps import STAGES

log = logging.getLogger(__name__)

_OPTIONS = ("workdir", "redo")
# Never closed: the workdir's lock lasts as long as the process.
_held = ExitStack()


class Workflow:
    """The jobs of one launch, as Snakemake's rules see them."""

    def __init__(self, launch: Launch, jobs: dict[str, dict[str, Any]]) -> None:
        self._launch, self._jobs = launch, jobs
        self.workdir = str(launch.workdir)
        self.receipt = lambda rule: launch.receipt(rule, "{job}")
        self.log = lambda rule: launch.log(rule, "{job}")
        self.targets = [self._receipt_of(name) for name in list(jobs)[-1:]]
        self.threads = self._lookup("threads")
        self.command = self._lookup("command")
        self.steps = self._lookup("steps")
        self.resources = {name: self._lookup(name) for name in ("mem_mb", "runtime")}

    def parents(self, wildcards: Any) -> list[str]:
        return [self._receipt_of(name) for name in self._jobs[wildcards.job]["parents"]]

    def succeeded(self) -> None:
        if self.targets and (self._launch.workdir / self.targets[0]).exists():
            show_results(self._launch.workdir)

    def failed(self) -> None:
        if show_failures(self._launch):
            sys.exit(2)

    def _receipt_of(self, name: str) -> str:
        return self._launch.receipt(self._jobs[name]["rule"], name)

    def _lookup(self, field: str) -> Callable[[Any], Any]:
        return lambda wildcards: self._jobs[wildcards.job][field]


def open_workflow(workflow: Any, config: dict[str, Any]) -> Workflow:
    """Plan the study. A cluster job parses the Snakefile again, and reads the frozen plan."""
    if frozen := config.get(FROZEN_KEY):
        return Workflow(Launch(Path(frozen["workdir"]), frozen["id"]), frozen["jobs"])
    _log_to_stderr()
    if any(level.name == "PROGRESS" for level in workflow.output_settings.quiet or ()):
        # --quiet leaves in a line or two for each turn of the scheduler.
        logging.getLogger("snakemake.logging").setLevel(logging.WARNING)
    try:
        return _plan(workflow)
    except UserError as error:
        print(f"makelm: {error}", file=sys.stderr, flush=True)
        sys.exit(2)


def _plan(workflow: Any) -> Workflow:
    options = _options(workflow)
    workdir = Path(str(options.get("workdir", "."))).expanduser().resolve()
    if workflow.overwrite_workdir and workdir != Path.cwd():
        raise UserError("--directory and the workdir differ. Give only the workdir.")
    profile = read_profile(_profile_folder())
    graph = build_graph(Path(options["study"]), workdir)
    for name in profile.unused_resources(graph):
        log.warning("Warning: the profile has resources for '%s', which this study lacks.", name)
    # True also for --dag, --summary and the like, none of which runs a job.
    only_looking = workflow.output_settings.dryrun or _only_prints()
    if not only_looking:
        _held.enter_context(workdir_lock(workdir))
    plan = make_plan(graph, Store(workdir), _redo(options))
    jobs = make_jobs(plan, profile, _cores(workflow))
    launch = Launch.new(workdir)
    summaries = {job.name: _summary(job, launch, profile) for job in jobs}
    if not only_looking:
        record_study(plan)
        if jobs:
            log.info(
                "%d of %d steps to run, in %d jobs.", len(plan.todo), len(graph.steps), len(jobs)
            )
            make_way(plan)
            launch.freeze(jobs, summaries)
            # Cluster jobs get this list as their --configfiles.
            workflow.config_settings.configfiles = [launch.plan_path]
        else:
            log.info("Nothing to run: every step is stored.")
            show_results(workdir)
    return Workflow(launch, summaries)


def _summary(job: Job, launch: Launch, profile: Profile) -> dict[str, Any]:
    names = [step.name for step in job.steps]
    worker = [sys.executable, "-P", "-m", "makelm.launch.worker", str(launch.folder), job.name]
    return {
        "rule": job.rule,
        "parents": job.parents,
        "steps": names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else ""),
        "command": shlex.join(worker),
        "threads": job.resources.threads,
        "mem_mb": job.resources.memory_mb,
        "runtime": math.ceil(job.resources.time_seconds / 60),
    }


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


def _profile_folder() -> Path | None:
    from snakemake.cli import get_profile_dir

    names = [name for name in _arguments().profile or [] if name != "none"]
    found = get_profile_dir(names[-1]) if names else None
    if names and not found:
        # --directory has changed the folder that a relative path started from.
        raise UserError(f"with --directory, give the profile '{names[-1]}' as an absolute path.")
    return Path(found[0]).resolve() if found else None


def _cores(workflow: Any) -> int:
    settings = workflow.resource_settings
    cores = settings.cores if isinstance(settings.cores, int) else None
    return int(cores or settings.nodes or 1)


def _log_to_stderr() -> None:
    logger = logging.getLogger("makelm")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [logging.StreamHandler()]
