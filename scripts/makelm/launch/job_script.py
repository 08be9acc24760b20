"""The Bash script of one job: setup lines, deadline, `srun` or `mpiexec`, container and worker.

Bash, because a compute node may have no Python outside the image. Only `setup` lines are shell
code; every other value is quoted.
"""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from makelm.launch import slurm
from makelm.launch.container import PYTHON, wrap
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.launch.pjm.script import mpiexec
from makelm.launch.site import Place, Site
from makelm.store.store import Store
from makelm.study.checks import BASE_LINK
from makelm.study.resources import Resources
from makelm.study.steps import Local, Stored
from makelm.study.tracking import active_trackers, tracker_variables

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# The scheduler's clock starts a little before the script does.
_MAX_MARGIN_SECONDS = 60


@dataclass(frozen=True)
class Task:
    """A Python module to run on every rank, with what it needs to see in a container."""

    module: str
    arguments: Sequence[str]
    resources: Resources
    read_only: Iterable[Path] = ()
    writable: Iterable[Path] = ()
    env: dict[str, str] = field(default_factory=dict)
    inherit: Sequence[str] = ()


def job_script(site: Site, launch: Launch, job: Job, *, submitted: bool) -> str:
    """`submitted` is false for a job that runs where the study was launched."""
    scheduler = site.profile.scheduler if submitted else "local"
    is_light = job.steps[0].kind.light if site.profile.scheduler == "local" else not submitted
    place = site.login if is_light else site.compute
    log = launch.workdir / launch.log(job.rule, job.name)
    receipt = launch.workdir / launch.receipt(job.rule, job.name)
    for path in (log, receipt, launch.exit_code_path(job.name)):
        path.parent.mkdir(parents=True, exist_ok=True)
    lines = []
    if submitted:
        lines += [f"exec >>{shlex.quote(str(log))} 2>&1", *_deadline(job.resources.time_seconds)]
        lines += ['echo "Job ${SLURM_JOB_ID:-$PJM_JOBID} starts on $HOSTNAME, $(date)"']
    lines += task_lines(site, place, scheduler, launch.workdir, _worker(launch, job), log)
    lines += [f'echo "$code" >{shlex.quote(str(launch.exit_code_path(job.name)))}']
    lines += ['[ "$code" = 0 ] || exit "$code"', f"touch {shlex.quote(str(receipt))}"]
    return "\n".join(lines) + "\n"


def task_lines(
    site: Site, place: Place, scheduler: str, workdir: Path, task: Task, log: Path
) -> list[str]:
    """Lines that run the task, and leave its exit code in `$code`."""
    resources, env = task.resources, {**site.profile.settings.env, **task.env}
    if site.cards and not resources.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    if place.image:
        env["MAKELM_IMAGE_DIGEST"] = place.image.digest
    lines = [f"cd {shlex.quote(str(workdir))} || exit", *setup_lines(place.setup)]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]

    starter, arguments = [], list(task.arguments)
    if scheduler == "slurm":
        starter = slurm.srun(resources)
        arguments += ["--ranks-started"] * (resources.nodes > 1)
    elif scheduler == "pjm" and resources.num_ranks > 1:
        # mpiexec puts each rank's output in a file of its own. Rank 0's belongs in the log.
        to_log = 'if [ "$PMIX_RANK" = 0 ]; then exec >>"$0" 2>&1; fi; exec "$@"'
        starter = [*mpiexec(resources.num_ranks, log), "bash", "--norc", "-c", to_log, str(log)]
        arguments.append("--ranks-started")
        lines += [
            'if [ -z "$MAKELM_MASTER_ADDR" ] && command -v pjshowip >/dev/null; then',
            '    export MAKELM_MASTER_ADDR="$(pjshowip | sed -n 1p)"',
            "fi",
        ]
    command = [PYTHON if place.image else place.python, "-P", "-m", task.module, *arguments]
    if place.container and place.image:
        (home := workdir / "cache" / "home").mkdir(parents=True, exist_ok=True)
        command = wrap(
            place.container, place.image, command, folder=workdir, home=home,
            writable=task.writable, read_only=task.read_only, inherit=[*env, *task.inherit],
            gpus=bool(resources.gpus),
        )  # fmt: skip
    # The job ends with this shell, so it must outlive the warnings that make the worker save.
    return [*lines, "trap : TERM USR1", shlex.join([*starter, *command]), "code=$?"]


def setup_lines(setup: Sequence[str]) -> list[str]:
    if not setup:
        return []
    complain = 'echo "makelm: a setup line of the profile failed: $BASH_COMMAND" >&2'
    return [f"trap {shlex.quote(complain)} ERR", "set -e", *setup, "set +eu", "trap - ERR"]


def _deadline(seconds: int) -> list[str]:
    margin = min(_MAX_MARGIN_SECONDS, seconds // 20)
    return [
        f"end=$(($(date +%s) + {seconds}))",
        # Slurm 23.02 and later say when the job ends, which a site's rules may make sooner.
        "if ((${SLURM_JOB_END_TIME:-end} < end)); then end=$SLURM_JOB_END_TIME; fi",
        f"export MAKELM_DEADLINE=$((end - {margin}))",
    ]


def _worker(launch: Launch, job: Job) -> Task:
    resources = job.resources
    arguments = [str(launch.folder), job.name, "--threads", str(resources.threads)]
    arguments += ["--memory-mb", str(resources.memory_mb)]
    sources = {item for step in job.steps for item in step.inputs.values()}
    read_only = {path for item in sources if isinstance(item, Local) for path in _paths(item)}
    for item in sources:
        if isinstance(item, Stored):
            read_only.update(_local_models_beneath(item, launch.workdir))
    if resources.deepspeed_config:
        read_only.add(Path(resources.deepspeed_config))
    inherit, writable = tracker_variables(job.tracking, os.environ), []
    if tensorboard := active_trackers(job.tracking).get("tensorboard"):
        writable.append(launch.workdir / Path(tensorboard["folder"]).expanduser())
        writable[0].mkdir(parents=True, exist_ok=True)
    env = {}
    if job.steps[0].kind.stage == "download":
        env = _files_for_downloads()
        read_only |= set(map(Path, env.values()))
        inherit.append("NGC_*")
    return Task("makelm.launch.worker", arguments, resources, read_only, writable, env, inherit)


def _paths(source: Local) -> set[Path]:
    """A local input, and the folders that its links lead to, as in the hub's cache."""
    root = Path(source.root)
    targets = ((root / name).resolve() for name in source.files)
    return {root, *(path.parent for path in targets if not path.is_relative_to(root.resolve()))}


def _local_models_beneath(source: Stored, workdir: Path) -> Iterator[Path]:
    """An adapter may sit on another, so the model at the bottom is no input of the step."""
    folder = Store(workdir).path(source)
    while (folder / BASE_LINK).is_symlink() and (folder / BASE_LINK).is_dir():
        folder = (folder / BASE_LINK).resolve()
        if not folder.is_relative_to(workdir.resolve()):
            yield folder
            yield from {path.resolve().parent for path in folder.iterdir() if path.is_file()}


def _files_for_downloads() -> dict[str, str]:
    """By variable: the site's certificates, and the hub's saved login."""
    hub_home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface").expanduser()
    named = {name: os.environ.get(name, "") for name in _CA_VARIABLES}
    named["HF_TOKEN_PATH"] = os.environ.get("HF_TOKEN_PATH") or str(hub_home / "token")
    return {name: path for name, path in named.items() if path and os.path.isfile(path)}  # noqa: PTH113
