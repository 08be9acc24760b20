"""`makelm containers`: builds the images that steps run in."""

import argparse
import shlex
from pathlib import Path

from makelm.arguments import Commands
from makelm.cli import options
from makelm.launch.containers import images


def register(commands: Commands) -> None:
    parser = commands.add_parser("containers", help="build the image that a profile names")
    options.add_profile(parser)
    parser.add_argument(
        "--variant",
        choices=["cpu", "cuda"],
        action="append",
        help="may repeat (default: what the profile needs)",
    )
    parser.add_argument(
        "--torch",
        metavar="BUILD",
        help="the CUDA image's build of torch: cu126 for CUDA 12.6 (default: PyPI's, CUDA 13)",
    )
    parser.add_argument(
        "--builder",
        choices=[*images.ENGINES, *images.SIF_TOOLS],
        help="default: the profile's engine, or the first of these that works here",
    )
    parser.add_argument("--machine", choices=list(images.PLATFORMS))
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
    from makelm.errors import UserError
    from makelm.launch.image_build import BuildOptions, build_image
    from makelm.launch.profile import find_profile, read_profile

    profile = read_profile(find_profile(arguments.profile))
    variants = dict.fromkeys(arguments.variant or [None])
    if len(variants) > 1 and (arguments.tag or arguments.output):
        raise UserError("--tag and --output name one image. Build one --variant at a time.")
    for variant in variants:
        torch = None if variant == "cpu" and "cuda" in variants else arguments.torch
        chosen = BuildOptions(
            variant, arguments.machine, arguments.builder, arguments.base_image, arguments.tag,
            arguments.output, arguments.no_sif, arguments.sif_args, torch,
        )  # fmt: skip
        for built in build_image(chosen, profile):
            print(built, flush=True)
