"""Identifies local files by their content, with a cache so that each is read only once."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from makelm.errors import UserError
from makelm.files import read_json, write_json
from makelm.planning.steps import Local, digest_of

log = logging.getLogger(__name__)

_CHUNK_BYTES = 4 * 1024**2
_PROGRESS_BYTES = 2 * 1024**3
# A file this fresh could change again within the same tick of a coarse clock.
_SETTLE_SECONDS = 2


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    size = path.stat().st_size
    with path.open("rb") as handle:
        while chunk := handle.read(_CHUNK_BYTES):
            digest.update(chunk)
            if handle.tell() % _PROGRESS_BYTES == 0:
                log.info("Checksum of %s: %.0f%%", path, 100 * handle.tell() / size)
    return digest.hexdigest()


class ContentCache:
    def __init__(self, workdir: Path) -> None:
        self._path = workdir / "cache" / "checksums.json"
        self._bytes_read = 0
        self._next_progress = _PROGRESS_BYTES
        try:
            self._known: dict[str, list[str]] = dict(read_json(self._path))
        except (OSError, ValueError, TypeError):
            self._known = {}

    def checksum(self, path: Path) -> str:
        try:
            status = path.stat()
            # ctime too: copying tools restore mtime after they change a file. And the inode:
            # a folder that is moved into another's place keeps its files' times.
            stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
            known = self._known.get(str(path))
            if known and known[0] == stamp:
                return known[1]
            value = checksum(path)
        except OSError as error:
            raise UserError(f"{path} can't be read: {error.strerror}.") from None
        if time.time() - status.st_ctime > _SETTLE_SECONDS:
            self._known[str(path)] = [stamp, value]
        self._bytes_read += status.st_size
        if self._bytes_read >= self._next_progress:
            log.info("Read %.0f GB of new files for their checksums", self._bytes_read / 1024**3)
            self._next_progress = self._bytes_read + _PROGRESS_BYTES
        return value

    def local(
        self,
        root: Path,
        files: Sequence[Path] | None = None,
        tag: Callable[[Path], str] | None = None,
    ) -> Local:
        """`files` under `root` (by default `root` alone) as an input.

        `tag` gives the part of a file's name that decides how it is read; by default its whole
        name below `root`, which for `root` itself is nothing.
        """
        files = [root] if files is None else files
        names = tuple(str(path.relative_to(root)) for path in files)
        checksums = tuple(self.checksum(path) for path in files)
        tags = [tag(path) for path in files] if tag else names
        size_bytes = sum(path.stat().st_size for path in files)
        return Local(str(root), names, checksums, digest_of([tags, checksums]), size_bytes)

    def save(self) -> None:
        """Best effort: planning also works in a workdir that is read-only or not yet there."""
        worthwhile = self._path.parents[1].is_dir() or self._bytes_read > _PROGRESS_BYTES
        if self._bytes_read and worthwhile:
            try:
                write_json(self._path, self._known)
            except OSError as error:
                log.debug("Checksums were not cached: %s", error)
