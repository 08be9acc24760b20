"""`makelm containers`: builds the images that steps run in."""

import argparse
import logging
import shlex
from pathlib import Path

from makelm.cli.main import Commands
from makelm.errors import UserError
from makelm.launch import images

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    parser = commands.add_parser("containers", help="build the CPU or CUDA image, and its SIF")
    parser.add_argument(
        "--variant", choices=["cpu", "cuda"], action="append", help="may repeat (default: cpu)"
    )
    parser.add_argument(
        "--builder",
        choices=[*images.ENGINES, *images.SIF_TOOLS],
        help="default: the first of these that works here",
    )
    parser.add_argument("--machine", choices=list(images.PLATFORMS), default=images.this_machine())
    parser.add_argument("--base-image", metavar="IMAGE", help="needs python3 (3.11+) with venv")
    parser.add_argument("--tag", help="the image's name in Docker or podman (default: makelm-cpu)")
    sif = parser.add_mutually_exclusive_group()
    sif.add_argument("--output", type=Path, help="the SIF (default: containers/makelm-cpu.sif)")
    sif.add_argument("--no-sif", action="store_true", help="stop after Docker's or podman's image")
    parser.add_argument(
        "--sif-args",
        type=shlex.split,
        default=[],
        metavar="ARGS",
        help="further options for `apptainer build`, written as --sif-args='...'",
    )
    parser.set_defaults(handle=handle)


def handle(arguments: argparse.Namespace) -> None:
    variants = dict.fromkeys(arguments.variant or ["cpu"])
    if len(variants) > 1 and (arguments.tag or arguments.output):
        raise UserError("--tag and --output name one image. Build one --variant at a time.")
    recipes = [images.Recipe(name, arguments.machine, arguments.base_image) for name in variants]
    builder = arguments.builder or images.find_builder()
    tool = builder if builder in images.SIF_TOOLS else images.find_sif_tool()
    if builder == tool and (arguments.no_sif or arguments.tag):
        raise UserError(f"{builder} builds only a SIF. --no-sif and --tag need docker or podman.")
    if arguments.output and not tool:
        raise UserError("--output needs apptainer or singularity on PATH.")

    for recipe in recipes:
        sif, tag = arguments.output or recipe.sif, arguments.tag or recipe.name
        if builder == tool:
            images.build_sif(recipe, builder, sif, arguments.sif_args)
            print(sif)
            continue
        images.build_image(recipe, builder, tag)
        print(tag)
        if arguments.no_sif:
            continue
        if tool:
            images.convert_to_sif(builder, tag, tool, sif, arguments.sif_args)
            print(sif)
        else:
            log.warning("No SIF was made: neither apptainer nor singularity is on PATH.")
