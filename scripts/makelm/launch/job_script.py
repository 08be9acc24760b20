"""The Bash script of one job: setup lines, deadline, `srun` or `mpiexec`, container and worker.

Bash, because a compute node may have no Python outside the image. Only `setup` lines are shell
code; every other value is quoted.
"""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from makelm.config.resources import Resources
from makelm.config.tracking import active_trackers, tracker_variables
from makelm.launch.containers.runtime import PYTHON, wrap
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.launch.schedulers import slurm
from makelm.launch.schedulers.pjm import mpiexec
from makelm.launch.site import JobEnvironment, Site
from makelm.planning.model_checks import BASE_LINK
from makelm.planning.steps import Local, Stored
from makelm.store.store import Store
from makelm.store.time_limits import PAUSED, RESTART

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# The scheduler's clock starts a little before the script does.
_MAX_MARGIN_SECONDS = 60
# Each restart halves a micro-batch, so these take a million examples down to one.
_RESTARTS_PER_STEP = 20
# Runs one rank, and notes in the file $0 if it asks for a restart. The exit code of srun or mpiexec
# can't tell: they may kill the other ranks, and then report that. The traps come first, or an early
# signal would end this shell and leave the rank behind.
_NOTE_RESTART = f"""\
forward() {{ [ -n "$!" ] || exit {PAUSED}; kill -$1 $! 2>/dev/null; }}
trap 'forward TERM' TERM; trap 'forward USR1' USR1
"$@" & rank=$!
while kill -0 $rank 2>/dev/null; do wait $rank; done
wait $rank; code=$?
if [ $code = {RESTART} ]; then echo >>"$0"; fi
exit $code"""


@dataclass(frozen=True)
class Program:
    """A Python module to run on every rank, with the paths and variables of its container."""

    module: str
    arguments: Sequence[str]
    resources: Resources
    read_only: Iterable[Path] = ()
    writable: Iterable[Path] = ()
    env: dict[str, str] = field(default_factory=dict)
    inherit: Sequence[str] = ()
    max_restarts: int = 0
    """How often it runs again after the exit code `RESTART`."""


def job_script(site: Site, launch: Launch, job: Job, *, submitted: bool) -> str:
    """`submitted` is false for a job that runs where the study was launched."""
    scheduler = site.profile.scheduler if submitted else "local"
    is_light = job.steps[0].kind.light if site.profile.scheduler == "local" else not submitted
    where = site.login if is_light else site.compute
    log = launch.workdir / launch.log(job.rule, job.name)
    receipt = launch.workdir / launch.receipt(job.rule, job.name)
    for path in (log, receipt, launch.exit_code_path(job.name)):
        path.parent.mkdir(parents=True, exist_ok=True)
    lines = []
    if submitted:
        lines += [f"exec >>{shlex.quote(str(log))} 2>&1", *_deadline(job.resources.time_seconds)]
        lines += ['echo "Job ${SLURM_JOB_ID:-$PJM_JOBID} starts on $HOSTNAME, $(date)"']
    lines += program_lines(site, where, scheduler, launch.workdir, _worker(launch, job), log)
    lines += [f'echo "$code" >{shlex.quote(str(launch.exit_code_path(job.name)))}']
    lines += ['[ "$code" = 0 ] || exit "$code"', f"touch {shlex.quote(str(receipt))}"]
    return "\n".join(lines) + "\n"


def program_lines(
    site: Site, where: JobEnvironment, scheduler: str, workdir: Path, program: Program, log: Path
) -> list[str]:
    """Lines that run the program, and leave its exit code in `$code`."""
    resources, env = program.resources, {**site.profile.settings.env, **program.env}
    if site.gpu_groups and not resources.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    if where.image:
        env["MAKELM_IMAGE_DIGEST"] = where.image.digest
    lines = [f"cd {shlex.quote(str(workdir))} || exit", *setup_lines(where.setup)]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]

    starter, arguments = [], list(program.arguments)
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
    command = [PYTHON if where.image else where.python, "-P", "-m", program.module, *arguments]
    if where.container and where.image:
        (home := workdir / "cache" / "home").mkdir(parents=True, exist_ok=True)
        command = wrap(
            where.container, where.image, command, folder=workdir, home=home,
            writable=program.writable, read_only=program.read_only,
            inherit=[*env, *program.inherit], gpus=bool(resources.gpus),
        )  # fmt: skip
    # The job ends with this shell, so it must outlive the warnings that make the worker save.
    lines += ["warned=; trap warned=1 TERM USR1"]
    if not program.max_restarts:
        return [*lines, shlex.join([*starter, *command]), "code=$?"]
    if "--ranks-started" in arguments:
        attempt = _watching_ranks(starter, command, Path(f"{log}.restart"))
    else:
        attempt = [shlex.join([*starter, *command]), "code=$?"]
    return [*lines, *_restarting(attempt, program.max_restarts)]


def _watching_ranks(starter: list[str], command: list[str], note: Path) -> list[str]:
    """Lines that leave `RESTART` in `$code` if any rank has ended with it."""
    path = shlex.quote(str(note))
    return [
        f": >{path}",
        shlex.join([*starter, "bash", "--norc", "-c", _NOTE_RESTART, str(note), *command]),
        "code=$?",
        f"if read -r _ <{path}; then code={RESTART}; fi",
        f"rm -f {path}",
    ]


def _restarting(attempt: list[str], max_restarts: int) -> list[str]:
    body = [
        *attempt,
        f'[ "$code" = {RESTART} ] || break',
        # New processes would know nothing of the warning.
        f'if [ -n "$warned" ]; then code={PAUSED}; break; fi',
    ]
    loop = f"for ((restarts = 0; restarts <= {max_restarts}; restarts++)); do"
    return [loop, *(f"    {line}" for line in body), "done"]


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


def _worker(launch: Launch, job: Job) -> Program:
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
    return Program(
        "makelm.launch.worker", arguments, resources, read_only, writable, env, inherit,
        max_restarts=_RESTARTS_PER_STEP * len(job.steps),
    )  # fmt: skip


def _paths(source: Local) -> set[Path]:
    """A local input, and the folders that its links lead to, as in the hub's cache."""
    root = Path(source.root)
    if source.listing == "modules":  # Their folder may hold much else, or be the user's home.
        return {root / name for name in source.files}
    targets = ((root / name).resolve() for name in source.files)
    return {root, *(path.parent for path in targets if not path.is_relative_to(root.resolve()))}


def _local_models_beneath(source: Stored, workdir: Path) -> Iterator[Path]:
    """An adapter may sit on another, so the model at the bottom is not an input of the step."""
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
