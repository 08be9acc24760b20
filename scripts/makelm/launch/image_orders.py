"""Works out from a profile and the command's options which image to build, where and with what."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from makelm.assets import is_in_package
from makelm.errors import UserError
from makelm.launch import images
from makelm.launch.image_job import build_in_job
from makelm.launch.image_store import sif_path
from makelm.launch.profile import Profile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """What is None follows from the profile."""

    variant: str | None
    machine: str | None
    builder: str | None
    base_image: str | None
    tag: str | None
    output: Path | None
    no_sif: bool
    sif_args: list[str]


def fulfil(order: Order, profile: Profile) -> Iterator[str | Path]:
    """Build the image, and yield its name in the engine and its SIF as each is ready."""
    needed = _needed_by(profile, order.base_image)
    recipe = replace(
        needed, variant=order.variant or needed.variant, machine=order.machine or needed.machine
    )
    container = profile.settings.container
    if container and recipe == needed:
        order = _as_profile_names_it(order, profile)
    sif = order.output or Path("containers", f"{recipe.name}.sif").absolute()
    tag = order.tag or recipe.name

    in_job = recipe.machine != images.this_machine() and profile.scheduler in ("slurm", "pjm")
    if container and container.uses_sif and in_job and order.builder not in images.ENGINES:
        build_in_job(profile, recipe, order.builder or container.runtime, sif, order.sif_args)
        yield sif
        return
    builder = order.builder or images.find_builder()
    tool = builder if builder in images.SIF_TOOLS else images.find_sif_tool()
    if builder == tool and (order.no_sif or order.tag):
        raise UserError(f"{builder} builds only a SIF. --no-sif and --tag need docker or podman.")
    if order.output and not tool:
        raise UserError(f"{sif} can't be made without apptainer or singularity on PATH.")
    if builder == tool:
        images.build_sif(recipe, builder, sif, order.sif_args)
        yield sif
        return
    images.build_image(recipe, builder, tag)
    yield tag
    if tool and not order.no_sif:
        images.convert_to_sif(builder, tag, tool, sif, order.sif_args)
        yield sif
    elif not order.no_sif:
        log.warning("No SIF was made: neither apptainer nor singularity is on PATH.")


def _needed_by(profile: Profile, base_image: str | None) -> images.Recipe:
    """Going by the image's name, or else by whether the profile uses GPUs."""
    container = profile.settings.container
    name = container.image.rpartition("/")[2] if container else ""
    keys = ["default", *profile.settings.resources]
    has_gpus = any(profile.resources_named(key).gpus for key in keys)
    variant = "cuda" if "cuda" in name or (has_gpus and "cpu" not in name) else "cpu"
    machine = "aarch64" if "aarch64" in name or "arm64" in name else images.this_machine()
    return images.Recipe(variant, machine, base_image)


def _as_profile_names_it(order: Order, profile: Profile) -> Order:
    container = profile.settings.container
    assert container
    if not container.uses_sif:
        builder, tag = order.builder or container.runtime, container.image.removeprefix("docker://")
        if builder not in images.ENGINES:
            return order
        return replace(order, builder=builder, tag=order.tag or tag)
    if order.output or order.no_sif:
        return order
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
    return replace(order, output=sif)
