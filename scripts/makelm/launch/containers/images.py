"""Builds the CPU and CUDA images from the lock, with Docker, podman, Apptainer or Singularity."""

import grp
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from makelm.assets import assets_folder
from makelm.errors import UserError
from makelm.files import atomic
from makelm.launch.containers import images as fugaku

log = logging.getLogger(__name__)

LOCK = "envs/runtime.txt"
ENGINES = ("docker", "podman")
SIF_TOOLS = ("apptainer", "singularity")
MACHINES = {"aarch64": "aarch64", "arm64": "aarch64", "x86_64": "x86_64", "amd64": "x86_64"}
PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}
DEFAULT_TORCH, CUDA_BUILD = "default", r"cu\d{3}"
_SOURCES = ("containers/Dockerfile", "containers/makelm.def", "containers/install.sh", LOCK)
_PIP_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT")
_CA_VARIABLES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
GROUP = "fugaku"
LOCAL_TMPDIR = "if [ -d /worktmp ]; then export TMPDIR=/worktmp; fi"
"""The shared file systems can't hold a build's root folder."""


def this_machine() -> str:
    return MACHINES.get(platform.machine(), platform.machine())


@dataclass(frozen=True)
class Recipe:
    variant: str = "cpu"
    machine: str = field(default_factory=this_machine)
    base_image: str | None = None
    """None leaves the default of the Dockerfile and the definition."""
    assets: Path = field(default_factory=assets_folder)
    torch: str = DEFAULT_TORCH
    """The CUDA image's build of torch, such as cu126."""

    def __post_init__(self) -> None:
        if not re.fullmatch(f"{DEFAULT_TORCH}|{CUDA_BUILD}", self.torch):
            raise UserError(
                f"'{self.torch}' is not a CUDA build of torch. Write --torch cu126, or "
                "--variant cpu for the CPU build."
            )
        if self.variant != "cuda" and self.torch != DEFAULT_TORCH:
            raise UserError(f"--torch {self.torch} is for the CUDA image. Drop --variant cpu.")

    @property
    def name(self) -> str:
        return f"makelm-{self.variant}" + ("" if self.machine == "x86_64" else f"-{self.machine}")

    def sources(self) -> list[Path]:
        paths = [self.assets / name for name in _SOURCES]
        for path in paths:
            if not path.is_file():
                raise UserError(f"{path} is missing. Install makelm again.")
        return paths


def find_builder() -> str:
    """The first usable tool. A Docker client without an engine behind it doesn't count."""
    for tool in (*ENGINES, *SIF_TOOLS):
        if shutil.which(tool) and (
            tool in SIF_TOOLS or subprocess.run([tool, "info"], capture_output=True).returncode == 0
        ):
            return tool
    raise UserError("Found no working docker, podman, apptainer or singularity. Install one.")


def find_sif_tool() -> str | None:
    return next((tool for tool in SIF_TOOLS if shutil.which(tool)), None)


def build_image(recipe: Recipe, engine: str, tag: str) -> None:
    """Build the Dockerfile into the engine's own store."""
    with tempfile.TemporaryDirectory(prefix="makelm-image-") as scratch:
        context, secrets = _gather(recipe, Path(scratch))
        command = [engine, "build", "--network=host", "--tag", tag]
        command += [f"--platform={PLATFORMS[recipe.machine]}", *_build_arguments(recipe)]
        for secret in sorted(secrets.iterdir()):
            command += ["--secret", f"id={secret.name},src={secret}"]
        _run([*command, "."], context)


def convert_to_sif(engine: str, tag: str, tool: str, sif: Path, args: Sequence[str] = ()) -> None:
    """Turn an engine's image into a SIF. `args` go to the tool's `build`."""
    with tempfile.TemporaryDirectory(prefix="makelm-image-") as scratch:
        # Apptainer would compress an archive's layers, only to unpack them again.
        as_folder = (engine, tool) == ("podman", "apptainer")
        layout = ["--format=oci-dir", "--uncompressed"] * as_folder
        _run([engine, "save", *layout, "--output", "image", tag], Path(scratch))
        source = "oci:image" if as_folder else "docker-archive:image"
        with atomic(sif.absolute()) as partial:
            _run([tool, "build", "--disable-cache", *args, str(partial), source], Path(scratch))


def build_sif(recipe: Recipe, tool: str, sif: Path, args: Sequence[str] = ()) -> None:
    """Build the definition, with no container engine. `args` go to the tool's `build`."""
    if recipe.machine != this_machine():
        raise UserError(
            f"{tool} builds only for this machine ({this_machine()}). "
            f"Build the {recipe.machine} image on such a node, or with Docker or podman and QEMU."
        )
    with (
        tempfile.TemporaryDirectory(prefix="makelm-image-") as scratch,
        atomic(sif.absolute()) as partial,
    ):
        context, command = sif_command(recipe, tool, Path(scratch), partial, args)
        _run(command, context, named=[tool, "build"])


def sif_command(
    recipe: Recipe, tool: str, scratch: Path, sif: Path, args: Sequence[str]
) -> tuple[Path, list[str]]:
    """Gather the inputs in `scratch`, and return the folder to build in, and the command."""
    context, secrets = _gather(recipe, scratch)
    command = [tool, "build", *args, *_build_arguments(recipe, definition=True)]
    command += ["--fakeroot"] * (os.geteuid() != 0)
    command += ["--bind", f"{context / 'wheels'}:/run/wheels:ro"]
    command += ["--bind", f"{secrets}:/run/secrets:ro"]
    command += [str(sif), "makelm.def"]
    if os.geteuid() != 0 and fugaku.is_member():
        command = fugaku.in_group(command, scratch, sif)
    return context, command


def _build_arguments(recipe: Recipe, *, definition: bool = False) -> list[str]:
    values = {"VARIANT": recipe.variant, "TORCH_BUILD": recipe.torch}
    if base := recipe.base_image:
        values["BASE_IMAGE"] = base.removeprefix("docker://")
        if definition and (base.endswith((".sif", ".tar")) or Path(base).is_file()):
            if not Path(base).is_file():
                raise UserError(f"The base image {base} does not exist.")
            values["BOOTSTRAP"] = "docker-archive" if base.endswith(".tar") else "localimage"
            values["BASE_IMAGE"] = str(Path(base).resolve())
    return [word for pair in values.items() for word in ("--build-arg", "=".join(pair))]


def _gather(recipe: Recipe, scratch: Path) -> tuple[Path, Path]:
    """Make the build context and, apart from it, the folder of secrets."""
    context, secrets = scratch / "context", scratch / "secrets"
    (context / "wheels").mkdir(parents=True)
    secrets.mkdir()
    for source in recipe.sources():
        shutil.copy(source, context)

    # Index URLs often hold a password, so they travel as a secret and not as build arguments.
    variables = {name: os.environ[name] for name in _PIP_VARIABLES if os.environ.get(name)}
    remote_links = []
    for link in os.environ.get("PIP_FIND_LINKS", "").split():
        if link.startswith(("http://", "https://")):
            remote_links.append(link)
            continue
        folder = Path(unquote(urlsplit(link).path) if link.startswith("file:") else link)
        if not folder.expanduser().is_dir():
            raise UserError(f"PIP_FIND_LINKS names {folder}, which is not a folder.")
        for wheel in folder.expanduser().glob("*.whl"):
            shutil.copy(wheel, context / "wheels")
    if remote_links:
        variables["PIP_FIND_LINKS"] = " ".join(remote_links)
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    (secrets / "pip").write_text("".join(exports))

    if name := next((name for name in _CA_VARIABLES if os.environ.get(name)), None):
        if not Path(os.environ[name]).is_file():
            raise UserError(f"{name} names {os.environ[name]}, which is not a file.")
        shutil.copy(os.environ[name], secrets / "ca")
    return context, secrets


def _run(command: list[str], folder: Path, named: list[str] | None = None) -> None:
    """`named` has the program and its action, if `command` wraps them."""
    program, action = named or command[:2]
    if not shutil.which(program):
        raise UserError(f"{program} is not on PATH. Install it, or load its module.")
    log.info("%s", shlex.join(command))
    # Older Docker versions know secrets and mounts only with BuildKit switched on.
    environment = {**os.environ, "DOCKER_BUILDKIT": "1"}
    code = subprocess.run(command, cwd=folder, env=environment, stdout=sys.__stderr__).returncode
    if code:
        raise UserError(f"`{program} {action}` failed with exit code {code}; see above.")


def is_member() -> bool:
    try:
        return grp.getgrnam(GROUP).gr_gid in (os.getgid(), *os.getgroups())
    except KeyError:
        return False


def in_group(command: list[str], inputs: Path, sif: Path) -> list[str]:
    """Wrap a build that starts in a folder of `inputs`, reads only `inputs` and writes `sif`.

    Fakeroot keeps only the primary group, and only `GROUP` may enter the home folders, one of which
    the build mounts. That group can't enter a project's data area, so the build runs on a copy.
    """
    start = '"$MAKELM_BUILD"'
    words = [
        f"{start}/image.sif"
        if word == str(sif)
        else f"{start}/inputs{shlex.quote(word.removeprefix(str(inputs)))}"
        if word.startswith(f"{inputs}/")
        else shlex.quote(word)
        for word in command
    ]
    # `sg` is `newgrp` for one command. As a setuid program it doesn't pass TMPDIR on.
    build = f"export TMPDIR={start}; exec {' '.join(words)}"
    lines = [
        "set -e",
        LOCAL_TMPDIR,
        "MAKELM_BUILD=$(mktemp -d); export MAKELM_BUILD",
        f"trap 'rm -rf {start}' EXIT",
        f"cp -R {shlex.quote(str(inputs))} {start}/inputs",
        f'cd {start}/inputs/"${{PWD##*/}}"',
        f"sg {GROUP} -c {shlex.quote(build)}",
        f"cp {start}/image.sif {shlex.quote(str(sif))}",
    ]
    return ["bash", "-c", "\n".join(lines)]
