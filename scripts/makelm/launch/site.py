"""A profile on this machine: its images and GPUs, found and checked before any job starts."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.launch.containers.images import this_machine
from makelm.launch.containers.runtime import Container, Image
from makelm.launch.containers.store import prepare
from makelm.launch.gpus import GpuGroups, usable_groups
from makelm.launch.profile import HOST, Profile
from makelm.launch.schedulers import SCHEDULERS, slurm


@dataclass(frozen=True)
class JobEnvironment:
    """The setup lines, image and Python of the login node, or of the compute nodes."""

    setup: list[str]
    container: Container | None = None
    image: Image | None = None
    python: str = sys.executable


@dataclass(frozen=True)
class Site:
    profile: Profile
    compute: JobEnvironment
    login: JobEnvironment
    gpu_groups: GpuGroups = field(default_factory=list)
    """Empty where a scheduler hands them out, or no job needs one."""


def prepare_site(profile: Profile, workdir: Path, gpu_groups: GpuGroups | None = None) -> Site:
    settings = profile.settings
    container, python = settings.container, settings.python or sys.executable
    compute = _environment(profile, container, settings.setup, workdir, python)
    setup = settings.setup if settings.login.setup is None else settings.login.setup
    if container is None or settings.login.image == HOST:
        login = JobEnvironment(setup)
    elif settings.login.image:
        own = Container.model_validate({**container.model_dump(), "image": settings.login.image})
        login = _environment(profile, own, setup, workdir)
    else:
        login = JobEnvironment(setup, container, compute.image)
    _check_runs_here(profile, login, "Set `login: {image: host}`, or name an image for it there.")
    if profile.scheduler == "local":
        _check_runs_here(profile, compute, "Build the image for this machine.")
    return Site(profile, compute, login, gpu_groups or [])


def find_gpus(profile: Profile, asked: Iterable[tuple[str, Resources]]) -> GpuGroups:
    """This machine's GPUs, if one of the named requests needs any."""
    name, resources = max(asked, key=lambda item: item[1].gpus, default=("", Resources()))
    if profile.scheduler != "local" or not resources.gpus:
        return []
    groups = usable_groups(profile.settings.gpu_groups or [])
    gpus = [gpu for group in groups for gpu in group]
    if resources.gpus > len(gpus):
        raise profile.error(
            ("resources",),
            f"'{name}' asks for {resources.gpus} GPUs, but there are only {len(gpus)} to use "
            f"({', '.join(gpus)}). Lower 'gpus'.",
        )
    return groups


def check_scheduler(profile: Profile, asked: Iterable[tuple[str, Resources]]) -> None:
    """Refuse requests that the scheduler could never run."""
    if not (scheduler := SCHEDULERS.get(profile.scheduler)):
        return
    for program in (scheduler.SUBMIT, scheduler.QUERY, scheduler.CANCEL):
        if not shutil.which(program):
            raise UserError(
                f"the profile submits jobs, but {program} is not on PATH. "
                "Run it on the cluster's login node, or choose another profile."
            )
    distinct = {resources: name for name, resources in asked}
    if profile.scheduler == "pjm":
        for resources, name in distinct.items():
            if resources.gpus and "gpu" not in profile.settings.pjm.limits:
                raise profile.error(
                    ("resources",),
                    f"'{name}' asks for GPUs, for which PJM has no common option. Set 'gpus: 0', "
                    "or give the site's own, as in `pjm: {limits: {gpu: 1}}`.",
                )
            profile.pjm_for(resources)
    # sinfo knows nothing of the other clusters that a profile may submit to.
    elif not profile.names_clusters and distinct:
        nodes = slurm.cluster_nodes()
        for resources, name in distinct.items():
            if problem := slurm.why_unschedulable(profile.slurm_request(resources), nodes):
                raise profile.error(("resources",), f"'{name}' {problem}")


def _environment(
    profile: Profile,
    container: Container | None,
    setup: list[str],
    workdir: Path,
    python: str = sys.executable,
) -> JobEnvironment:
    if container is None:
        return JobEnvironment(setup, python=python)
    image = prepare(container, workdir / "cache" / "images", profile.image_home(container))
    return JobEnvironment(setup, container, image)


def _check_runs_here(profile: Profile, where: JobEnvironment, hint: str) -> None:
    if not where.container or not where.image:
        return
    if where.image.machine not in (None, this_machine()):
        raise profile.error(
            ("container", "image"),
            f"this image is for {where.image.machine}, but some steps run on this "
            f"{this_machine()} machine. {hint}",
        )
    runtime = where.container.runtime
    script = "\n".join([*where.setup, f"command -v {shlex.quote(runtime)}"])
    if not shutil.which(runtime) and subprocess.run(
        ["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True
    ).returncode:  # fmt: skip
        raise profile.error(
            ("container", "runtime"),
            f"{runtime} is not on PATH. Install it, or load its module under `setup`.",
        )
