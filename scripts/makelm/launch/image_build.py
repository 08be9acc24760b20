"""Works out from a profile and the command's options which image to build, where and with what."""

import logging
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from makelm.assets import is_in_package
from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.launch.containers import images
from makelm.launch.containers.images import LOCAL_TMPDIR, Recipe, sif_command
from makelm.launch.containers.store import sif_path
from makelm.launch.job_script import setup_lines
from makelm.launch.one_off_job import run_one_off_job
from makelm.launch.profile import Profile
from makelm.launch.schedulers import SCHEDULERS
from makelm.launch.site import check_scheduler

log = logging.getLogger(__name__)

_BUILD_TIME = "1h"


@dataclass(frozen=True)
class BuildOptions:
    """The options of `makelm containers`. Those that are None follow from the profile."""

    variant: str | None
    machine: str | None
    builder: str | None
    base_image: str | None
    tag: str | None
    output: Path | None
    no_sif: bool
    sif_args: list[str]
    torch: str | None = None


def build_image(options: BuildOptions, profile: Profile) -> Iterator[str | Path]:
    """Build the image, and yield its name in the engine and its SIF as each is ready."""
    recipe, is_for_profile = _choose_recipe(options, profile)
    container = profile.settings.container
    if container and is_for_profile:
        options = _as_profile_names_it(options, profile)
    sif = options.output or Path("containers", f"{recipe.name}.sif").absolute()
    tag = options.tag or recipe.name

    # Away from the cluster, as on a laptop, an engine builds for its machines.
    scheduler = SCHEDULERS.get(profile.scheduler)
    on_cluster = scheduler and shutil.which(scheduler.SUBMIT)
    in_job = recipe.machine != images.this_machine() and on_cluster
    if container and container.uses_sif and in_job and options.builder not in images.ENGINES:
        build_in_job(profile, recipe, options.builder or container.runtime, sif, options.sif_args)
        yield sif
        return
    builder = options.builder or images.find_builder()
    tool = builder if builder in images.SIF_TOOLS else images.find_sif_tool()
    if builder == tool and (options.no_sif or options.tag):
        raise UserError(f"{builder} builds only a SIF. --no-sif and --tag need docker or podman.")
    if options.output and not tool:
        raise UserError(
            f"{sif} can't be made without apptainer or singularity on PATH. Install one, or "
            f"build only {builder}'s image with --no-sif."
        )
    if builder == tool:
        images.build_sif(recipe, builder, sif, options.sif_args)
        yield sif
        return
    images.build_image(recipe, builder, tag)
    yield tag
    if tool and not options.no_sif:
        images.convert_to_sif(builder, tag, tool, sif, options.sif_args)
        yield sif
    elif not options.no_sif:
        log.warning("No SIF was made: neither apptainer nor singularity is on PATH.")


def _choose_recipe(options: BuildOptions, profile: Profile) -> tuple[images.Recipe, bool]:
    """The recipe, and whether its image is the one that the profile names.

    The options come first, then the words in that name, then whether the profile uses GPUs.
    """
    container = profile.settings.container
    name = container.image.rpartition("/")[2] if container else ""
    keys = ["default", *profile.settings.resources]
    has_gpus = any(profile.resources_named(key).gpus for key in keys)
    named_torch = next(iter(re.findall(images.CUDA_BUILD, name)), None)
    named_machine = next((found for word, found in images.MACHINES.items() if word in name), None)
    needs_cuda = "cuda" in name or named_torch or (has_gpus and "cpu" not in name)
    needed = "cuda" if needs_cuda else "cpu"

    variant = options.variant or ("cuda" if options.torch else needed)
    machine = options.machine or named_machine or images.this_machine()
    torch = options.torch or (named_torch if variant == "cuda" else None) or images.DEFAULT_TORCH
    # The default names of x86-64 images name no machine, whichever one builds them.
    machines = [named_machine] if named_machine else [images.this_machine(), "x86_64"]
    is_for_profile = variant == needed and machine in machines and named_torch in (None, torch)
    return images.Recipe(variant, machine, options.base_image, torch=torch), is_for_profile


def _as_profile_names_it(options: BuildOptions, profile: Profile) -> BuildOptions:
    container = profile.settings.container
    assert container
    if not container.uses_sif:
        builder, tag = (
            options.builder or container.runtime,
            container.image.removeprefix("docker://"),
        )
        if builder not in images.ENGINES:
            return options
        return replace(options, builder=builder, tag=options.tag or tag)
    if options.output or options.no_sif:
        return options
    if not container.names_file:
        raise profile.error(
            ("container", "image"),
            "a run pulls this image from its registry. To build one, give --output.",
        )
    sif = sif_path(container, profile.image_home(container, is_new=True))
    if is_in_package(sif):
        raise UserError(
            "this profile is part of the installation, where an upgrade would lose its image. "
            "Copy the profiles to your project with `makelm init --profiles`, and build it there."
        )
    return replace(options, output=sif)


def build_in_job(profile: Profile, recipe: Recipe, tool: str, sif: Path, args: list[str]) -> None:
    """The node needs only Bash and `tool`. The job's log stays beside the SIF if it fails."""
    given = profile.resources_named("default")
    resources = Resources(
        threads=given.threads, memory=given.memory, time=_BUILD_TIME, partition=given.partition,
        account=given.account,
    )  # fmt: skip
    check_scheduler(profile, [("the image's build", resources)])
    sif = sif.absolute()
    sif.parent.mkdir(parents=True, exist_ok=True)
    # Beside the SIF, since the node must see it.
    folder = Path(tempfile.mkdtemp(dir=sif.parent, prefix=".build-"))
    try:
        context, command = sif_command(recipe, tool, folder / "inputs", folder / sif.name, args)
        lines = [
            LOCAL_TMPDIR,
            *setup_lines(profile.settings.setup),
            f"cd {shlex.quote(str(context))} && {shlex.join(command)}",
            "code=$?",
        ]
        run_one_off_job(profile, resources, lines, folder / "image.log")
    finally:
        shutil.rmtree(folder / "inputs", ignore_errors=True)
    (folder / sif.name).replace(sif)
    shutil.rmtree(folder)
