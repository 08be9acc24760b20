"""Puts a build of the lock's torch into this environment: `make install TORCH=cu126` runs it.

It runs before anything is installed, so it uses only the standard library and pip.
"""

import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

LOCK = Path(__file__).with_name("runtime.txt")
CHOICE = Path(sys.prefix, "torch-build")
INSTALLED = Path(sys.prefix, ".runtime-installed")
"""The Makefile reads the choice, and installs again while the second file is missing."""


def choose(build: str) -> None:
    if not re.fullmatch(r"default|cpu|cu\d{3}", build):
        sys.exit(f"makelm: TORCH={build} is not a build of torch. Write cu126, cpu or default.")
    (version,) = re.findall(r"^torch==([\d.]+)", LOCK.read_text(), re.MULTILINE)
    before = CHOICE.read_text().strip() if CHOICE.exists() else "default"
    installed = {_normal(package.name): package for package in metadata.distributions()}
    if build == before == "default":
        return
    if "torch" in installed and installed["torch"].version == f"{version}+{build}":
        CHOICE.write_text(build)
        return
    # `==VERSION` matches every build, and pip prefers one with a `+`.
    wanted = f"{version},!={version}+{before}" if build == "default" else f"{version}+{build}"
    # The wheel is fetched first, so that a failure leaves the environment as it was.
    with tempfile.TemporaryDirectory(dir=sys.prefix, prefix=".download-") as folder:
        if _pip("download", "--no-deps", "--dest", folder, f"torch=={wanted}"):
            hint = (
                f"Set PIP_EXTRA_INDEX_URL to the {build} wheel index that PyTorch's installation "
                "page gives, or PIP_FIND_LINKS to a folder that holds the wheel."
            )
            sys.exit(
                f"makelm: could not fetch torch=={wanted}. "
                + ("Check the network and pip's index." if build == "default" else hint)
            )
        INSTALLED.unlink(missing_ok=True)
        # The libraries of CUDA 12 and 13 have different names, but overwrite each other's files.
        if "torch" in installed:
            for names in (_cuda_libraries("torch", installed), {"torch"}):
                if names and _pip("uninstall", "--yes", *sorted(names)):
                    sys.exit(1)
        CHOICE.write_text(build)
        (wheel,) = Path(folder).glob("*.whl")
        sys.exit(_pip("install", "--requirement", str(LOCK), str(wheel)))


def _cuda_libraries(name: str, installed: dict[str, metadata.Distribution]) -> set[str]:
    """The installed ones that package `name` needs, directly or not."""
    found: set[str] = set()
    pending = [name]
    while pending:
        needed = {_normal(line) for line in installed[pending.pop()].requires or ()}
        new = {name for name in needed if re.match("nvidia-|cuda-|triton$", name)} - found
        found |= new & installed.keys()
        pending += new & installed.keys()
    return found


def _normal(requirement: str) -> str:
    name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def _pip(command: str, *arguments: str) -> int:
    return subprocess.call([sys.executable, "-m", "pip", command, "--quiet", *arguments])


if __name__ == "__main__":
    choose(sys.argv[1])
