"""A profile on this machine: its images and cards, found and checked before any job starts."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from makelm.errors import UserError
from makelm.launch import slurm
from makelm.launch.cards import Groups, usable_groups
from makelm.launch.container import Container, Image
from makelm.launch.image_store import prepare
from makelm.launch.images import this_machine
from makelm.launch.profile import HOST, Profile
from makelm.study.resources import Resources


@dataclass(frozen=True)
class Place:
    """Where a job runs: on the login node, or where the computing is done."""

    setup: list[str]
    container: Container | None = None
    image: Image | None = None
    python: str = sys.executable


@dataclass(frozen=True)
class Site:
    profile: Profile
    compute: Place
    login: Place
    cards: Groups = field(default_factory=list)
    """Empty where a scheduler hands them out, or no job needs one."""


def prepare_site(profile: Profile, workdir: Path, cards: Groups | None = None) -> Site:
    settings = profile.settings
    container, python = settings.container, settings.python or sys.executable
    compute = _place(profile, container, settings.setup, workdir, python)
    setup = settings.setup if settings.login.setup is None else settings.login.setup
    if container is None or settings.login.image == HOST:
        login = Place(setup)
    elif settings.login.image:
        own = Container.model_validate({**container.model_dump(), "image": settings.login.image})
        login = _place(profile, own, setup, workdir)
    else:
        login = Place(setup, container, compute.image)
    _check_runs_here(profile, login, "Set `login: {image: host}`, or name an image for it there.")
    if profile.scheduler == "local":
        _check_runs_here(profile, compute, "Build the image for this machine.")
    return Site(profile, compute, login, cards or [])


def find_cards(profile: Profile, asked: Iterable[tuple[str, Resources]]) -> Groups:
    """This machine's cards, if one of the named requests needs any."""
    name, resources = max(asked, key=lambda item: item[1].gpus, default=("", Resources()))
    if profile.scheduler != "local" or not resources.gpus:
        return []
    groups = usable_groups(profile.settings.gpu_groups or [])
    cards = [card for group in groups for card in group]
    if resources.gpus > len(cards):
        raise profile.error(
            ("resources",),
            f"'{name}' asks for {resources.gpus} GPUs, but there are only {len(cards)} to use "
            f"({', '.join(cards)}). Lower 'gpus'.",
        )
    return groups


def check_scheduler(profile: Profile, asked: Iterable[tuple[str, Resources]]) -> None:
    """Refuse requests that the scheduler could never run."""
    programs = {"slurm": ("sbatch", "squeue", "scancel"), "pjm": ("pjsub", "pjstat", "pjdel")}
    for program in programs.get(profile.scheduler, ()):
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
    elif profile.scheduler == "slurm" and not profile.names_clusters and distinct:
        nodes = slurm.cluster_nodes()
        for resources, name in distinct.items():
            if problem := slurm.misfit(resources, profile.settings.gpu_type, nodes):
                raise profile.error(("resources",), f"'{name}' {problem}")


def _place(
    profile: Profile,
    container: Container | None,
    setup: list[str],
    workdir: Path,
    python: str = sys.executable,
) -> Place:
    if container is None:
        return Place(setup, python=python)
    image = prepare(container, workdir / "cache" / "images", profile.image_home(container))
    return Place(setup, container, image)


def _check_runs_here(profile: Profile, place: Place, cure: str) -> None:
    if not place.container or not place.image:
        return
    if place.image.machine not in (None, this_machine()):
        raise profile.error(
            ("container", "image"),
            f"this image is for {place.image.machine}, but some steps run on this "
            f"{this_machine()} machine. {cure}",
        )
    runtime = place.container.runtime
    script = "\n".join([*place.setup, f"command -v {shlex.quote(runtime)}"])
    if not shutil.which(runtime) and subprocess.run(
        ["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True
    ).returncode:  # fmt: skip
        raise profile.error(
            ("container", "runtime"),
            f"{runtime} is not on PATH. Install it, or load its module under `setup`.",
        )
