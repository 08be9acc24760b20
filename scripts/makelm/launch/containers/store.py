"""Checks a profile's image, pulls it once, and finds its digest."""

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

from makelm.errors import UserError
from makelm.files import atomic, write_text
from makelm.launch.containers.images import MACHINES
from makelm.launch.containers.runtime import Container, Image
from makelm.locks import locked
from makelm.locks.machine import short_hash
from makelm.spelling import ending

log = logging.getLogger(__name__)

BUILD_COMMAND = "`makelm containers --profile NAME`"
# A SIF starts with a 32-byte launch line, 10 bytes of magic, 3 of version and 3 of architecture.
_SIF_MAGIC, _SIF_MACHINE = slice(32, 41), slice(45, 47)
_SIF_MACHINES = {"02": "x86_64", "04": "aarch64"}


def prepare(container: Container, cache: Path, relative_to: Path = Path()) -> Image:
    """The image, ready to run offline. Pulled SIFs and digests are kept in the folder `cache`.

    An existing SIF needs no runtime here: it may be installed on compute nodes only.
    """
    if not container.uses_sif:
        return _engine_image(container)
    if container.names_file:
        sif = sif_path(container, relative_to)
    else:
        sif = _pull_sif(container, cache.resolve())
    if not sif.is_file():
        raise UserError(
            f"The image {sif} is missing, or is not a file. Build it with "
            f"{BUILD_COMMAND}, or correct `container.image` in the profile."
        )
    with sif.open("rb") as handle:
        header = handle.read(48).decode("latin-1")
    if header[_SIF_MAGIC] != "SIF_MAGIC":
        raise UserError(f"{sif} is not a SIF image. Build one with {BUILD_COMMAND}.")
    return Image(str(sif), file_digest(sif, cache), _SIF_MACHINES.get(header[_SIF_MACHINE]))


def sif_path(container: Container, relative_to: Path) -> Path:
    return (relative_to / Path(os.path.expandvars(container.image)).expanduser()).resolve()


def file_digest(path: Path, cache: Path) -> str:
    """The file's SHA-256, which is computed again only when the file has been touched."""
    status = path.stat()
    identity = (str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    record = cache / f"{short_hash(repr(identity))}.digest"
    if not record.exists():
        with path.open("rb") as handle:
            write_text(record, f"sha256:{hashlib.file_digest(handle, 'sha256').hexdigest()}")
    return record.read_text()


def _pull_sif(container: Container, cache: Path) -> Path:
    reference = container.image if "://" in container.image else f"docker://{container.image}"
    name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2])[:60]
    sif = cache / f"{name}-{short_hash(reference)}.sif"
    with locked(sif.with_suffix(".lock")):
        if not sif.exists():
            log.info("Pulling %s to %s", reference, sif)
            with atomic(sif) as partial:
                _output(container, "pull", str(partial), reference)
    return sif


def _engine_image(container: Container) -> Image:
    info = json.loads(_output(container, "info", "--format={{json .}}"))
    if errors := info.get("ServerErrors"):
        raise UserError(f"{container.runtime} has no engine to talk to: {' '.join(errors)}")
    rootless = "name=rootless" in (info.get("SecurityOptions") or [])
    rootless |= info.get("host", {}).get("security", {}).get("rootless", False)

    reference = container.image.removeprefix("docker://")
    try:
        found = _output(container, "image", "inspect", reference)
    except UserError:
        # A bare name is one of ours: a registry's image of that name would be a stranger's.
        if "/" not in reference or reference.startswith("localhost/"):
            raise UserError(
                f"{container.runtime} has no image {reference}. Build it with {BUILD_COMMAND}, "
                "or give a full registry reference as `container.image` in the profile."
            ) from None
        log.info("Pulling %s", reference)
        _output(container, "pull", reference)
        found = _output(container, "image", "inspect", reference)
    details = json.loads(found)[0]
    digest = "sha256:" + details["Id"].removeprefix("sha256:")
    return Image(digest, digest, MACHINES.get(details["Architecture"]), rootless)


def _output(container: Container, *arguments: str) -> str:
    if not shutil.which(container.runtime):
        raise UserError(
            f"The profile asks for {container.runtime}, which is not on PATH. "
            "Install it or load its module, or change `container.runtime`."
        )
    command = [container.runtime, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UserError(f"`{' '.join(command)}` failed: {ending(result.stderr, 1000)}")
    return result.stdout
