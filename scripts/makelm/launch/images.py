"""Builds the CPU and CUDA images from the lock, with Docker, podman, Apptainer or Singularity."""

import hashlib
import logging
import os
import platform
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

log = logging.getLogger(__name__)

LOCK = "envs/runtime.txt"
ENGINES = ("docker", "podman")
SIF_TOOLS = ("apptainer", "singularity")
PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}
_SOURCES = ("containers/Dockerfile", "containers/makelm.def", "containers/install.sh", LOCK)
_PIP_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT")
_CA_VARIABLES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")


def this_machine() -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine(), platform.machine())


@dataclass(frozen=True)
class Recipe:
    variant: str = "cpu"
    machine: str = this_machine()
    base_image: str | None = None
    """None leaves the default of the Dockerfile and the definition."""
    assets: Path = field(default_factory=assets_folder)

    def __post_init__(self) -> None:
        if self.variant == "cuda" and self.machine != "x86_64":
            raise UserError(f"The CUDA image is for x86_64 only. On {self.machine}, build 'cpu'.")

    @property
    def name(self) -> str:
        return f"makelm-{self.variant}" + ("" if self.machine == "x86_64" else f"-{self.machine}")

    def sources(self) -> list[Path]:
        paths = [self.assets / name for name in _SOURCES]
        for path in paths:
            if not path.is_file():
                raise UserError(f"{path} is missing. Install makelm again.")
        return paths

    def fingerprint(self) -> str:
        """Changes with anything here that changes the image."""
        parts = [self.name, self.base_image, *(path.read_bytes() for path in self.sources())]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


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
        _run(command, context)


def sif_command(
    recipe: Recipe, tool: str, scratch: Path, sif: Path, args: Sequence[str]
) -> tuple[Path, list[str]]:
    """Gather the inputs in `scratch`, and return the folder to build in, and the command."""
    context, secrets = _gather(recipe, scratch)
    command = [tool, "build", *args, *_build_arguments(recipe, definition=True)]
    if os.geteuid() != 0:
        command.append("--fakeroot")
    command += ["--bind", f"{context / 'wheels'}:/run/wheels:ro"]
    command += ["--bind", f"{secrets}:/run/secrets:ro"]
    return context, [*command, str(sif), "makelm.def"]


def _build_arguments(recipe: Recipe, *, definition: bool = False) -> list[str]:
    values = {"VARIANT": recipe.variant}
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
            raise UserError(f"PIP_FIND_LINKS names {folder}, which is no folder.")
        for wheel in folder.expanduser().glob("*.whl"):
            shutil.copy(wheel, context / "wheels")
    if remote_links:
        variables["PIP_FIND_LINKS"] = " ".join(remote_links)
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    (secrets / "pip").write_text("".join(exports))

    if name := next((name for name in _CA_VARIABLES if os.environ.get(name)), None):
        if not Path(os.environ[name]).is_file():
            raise UserError(f"{name} names {os.environ[name]}, which is no file.")
        shutil.copy(os.environ[name], secrets / "ca")
    return context, secrets


def _run(command: list[str], folder: Path) -> None:
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on PATH. Install it, or load its module.")
    log.info("%s", shlex.join(command))
    # Older Docker versions know secrets and mounts only with BuildKit switched on.
    environment = {**os.environ, "DOCKER_BUILDKIT": "1"}
    code = subprocess.run(command, cwd=folder, env=environment, stdout=sys.__stderr__).returncode
    if code:
        raise UserError(f"`{command[0]} {command[1]}` failed with exit code {code}; see above.")
