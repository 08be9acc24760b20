"""Builds the cluster tests' real images, and keeps them until the lock or a recipe changes."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from makelm.files import atomic, write_text
from makelm.launch.containers.images import Recipe
from makelm.locks import locked

CACHE = Path(os.environ.get("MAKELM_TEST_CACHE", Path.home() / ".cache" / "makelm-tests"))
BASE_IMAGE = "localhost/makelm-test-base:bookworm"
FAST_SQUASH = "--mksquashfs-args '-comp zstd -Xcompression-level 1'"

# crun rejects hybrid cgroups, and root may lack the capability to raise limits.
CONTAINERS_CONF = """\
[engine]
runtime="runc"
cgroup_manager="cgroupfs"
events_logger="file"
[containers]
default_ulimits=["nofile=1024:1024","nproc=4096:4096"]
"""


def runtime_environment():
    """The variables that podman and Apptainer need on a test machine."""
    write_text(CACHE / "containers.conf", CONTAINERS_CONF)
    return {
        "CONTAINERS_CONF": str(CACHE / "containers.conf"),
        "APPTAINER_NO_PRIVS": "1",
        "APPTAINER_CACHEDIR": str(CACHE / "apptainer-cache"),
        "PATH": f"{os.environ['PATH']}:{CACHE / 'apptainer' / 'bin'}",
    }


def podman_has(image):
    return subprocess.run(["podman", "image", "exists", image]).returncode == 0


def base_image():
    """Debian with Python, made from the machine's apt sources so that no registry is needed."""
    with locked(CACHE / "base.lock"):
        if not podman_has(BASE_IMAGE):
            sources = Path("/etc/apt/sources.list.d/debian.sources")
            with tempfile.TemporaryDirectory() as scratch:
                archive = f"{scratch}/base.tar"
                command = ["mmdebstrap", "--variant=minbase"]
                command += ["--include=python3,python3-venv,ca-certificates", "bookworm", archive]
                subprocess.run(command + [sources] * sources.exists(), check=True)
                subprocess.run(["podman", "import", archive, BASE_IMAGE], check=True)
    return BASE_IMAGE


def base_archive():
    """The base image as a file, for builds without an engine."""
    image, archive = base_image(), CACHE / "base.tar"
    with locked(CACHE / "base.lock"):
        if not archive.exists():
            with atomic(archive) as partial:
                subprocess.run(["podman", "save", "--output", partial, image], check=True)
    return archive


def cpu_image():
    """The podman tag and the SIF of the CPU image, as `makelm containers` builds them."""
    recipe = Recipe(base_image=base_image())
    parts = [recipe.name, recipe.base_image, recipe.torch, *map(Path.read_bytes, recipe.sources())]
    fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
    tag, sif = f"localhost/makelm-test:{fingerprint}", CACHE / f"makelm-{fingerprint}.sif"
    with locked(CACHE / "build.lock"):
        if not (podman_has(tag) and sif.exists()):
            for stale in CACHE.glob("makelm-*.sif"):
                old_tag = f"localhost/makelm-test:{stale.stem.removeprefix('makelm-')}"
                if old_tag != tag:
                    subprocess.run(["podman", "rmi", old_tag], capture_output=True)
                stale.unlink()
            command = [sys.executable, "-m", "makelm", "containers", "--builder", "podman"]
            command += ["--base-image", BASE_IMAGE, "--tag", tag, "--output", sif]
            subprocess.run([*command, f"--sif-args={FAST_SQUASH}"], check=True)
    return tag, sif
