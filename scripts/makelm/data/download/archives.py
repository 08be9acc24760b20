"""Unpacks zip and tar archives, within their folder and within a limit on expansion."""

import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

import zstandard

from makelm.errors import UserError

MAX_EXPANSION = 200
"""Text shrinks about 4-fold, and the most repetitive JSON about 30-fold."""
ALWAYS_ALLOWED_BYTES = 1 << 30
MAX_ENTRIES = 1_000_000

_ZIP_MAGIC, _ZSTD_MAGIC = b"PK\x03\x04", b"\x28\xb5\x2f\xfd"
_DAMAGE = (
    EOFError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
)


def unpack(archive: Path, folder: Path, source: str) -> bool:
    """Unpack `archive`, told by its content, and return whether it is one. Errors name `source`."""
    target = _Target(folder, source, archive.stat().st_size)
    try:
        if _magic(archive) == _ZIP_MAGIC:
            _unpack_zip(archive, target)
        elif _is_tar(archive):
            _unpack_tar(archive, target)
        else:
            return False
    except (
        *_DAMAGE,
        RuntimeError,
        FileExistsError,
        IsADirectoryError,
        NotADirectoryError,
    ) as error:
        # zipfile raises RuntimeError for passwords and for methods that it lacks.
        raise target.refusal(f"can't be unpacked ({error})") from None
    target.copy_links()
    return True


class _Target:
    """The folder being filled. Only plain files are made, so no link can lead a write astray."""

    def __init__(self, folder: Path, source: str, archive_bytes: int) -> None:
        self.folder, self.source = folder, source
        self.max_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive_bytes)
        self.num_bytes = self.num_entries = 0
        self.links: dict[Path, Path] = {}

    def refusal(self, reason: str) -> UserError:
        return UserError(
            f"the archive {self.source} {reason}. If you trust it, unpack it yourself "
            "and name the folder with 'path'."
        )

    def count(self, size: int) -> None:
        self.num_bytes += size
        self.num_entries += 1
        if self.num_bytes > self.max_bytes:
            raise self.refusal(
                f"unpacks to over {self.max_bytes:,} bytes, past the limit of {MAX_EXPANSION} "
                "times its size"
            )
        if self.num_entries > MAX_ENTRIES:
            raise self.refusal(f"has more than {MAX_ENTRIES:,} entries")

    def path(self, name: str) -> Path:
        inner = PurePosixPath(os.path.normpath(name.replace("\\", "/")))
        if inner.is_absolute() or ".." in inner.parts:
            raise self.refusal(f"leads outside its folder, to '{name}'")
        return self.folder / inner

    def write(self, name: str, content: IO[bytes]) -> None:
        path = self.path(name)
        if "__MACOSX" not in path.relative_to(self.folder).parts:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)

    def link(self, name: str, to: str, *, relative: bool) -> None:
        start = PurePosixPath(name).parent if relative else PurePosixPath()
        self.links[self.path(name)] = self.path(str(start / to))

    def copy_links(self) -> None:
        for path, original in self.links.items():
            for _ in range(40):  # As many links in a row as Linux follows.
                original = self.links.get(original, original)
            if not original.is_file() or path.exists():
                raise self.refusal(f"has a link, '{path.name}', that leads to none of its files")
            self.count(original.stat().st_size)
            with original.open("rb") as content:
                self.write(str(path.relative_to(self.folder)), content)


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _unpack_zip(path: Path, target: _Target) -> None:
    with zipfile.ZipFile(path) as archive:
        # zipfile never yields more than an entry declares, so all can be checked beforehand.
        for entry in archive.infolist():
            target.count(entry.file_size)
            target.path(entry.filename)
        for entry in archive.infolist():
            if entry.filename.endswith(("/", "\\")):
                continue
            with archive.open(entry) as content:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    target.link(entry.filename, os.fsdecode(content.read(4096)), relative=True)
                else:
                    target.write(entry.filename, content)


@contextmanager
def _open_tar(path: Path) -> Iterator[tarfile.TarFile]:
    if _magic(path) == _ZSTD_MAGIC:
        with zstandard.open(path, "rb") as raw, tarfile.open(fileobj=raw, mode="r|") as archive:
            yield archive
    else:
        # Not "r|*", which stops after the first member of what pigz or pbzip2 wrote.
        with tarfile.open(path, "r:*") as archive:
            yield archive


def _is_tar(path: Path) -> bool:
    try:
        with _open_tar(path) as archive:
            return archive.next() is not None
    except _DAMAGE:
        return False


def _unpack_tar(path: Path, target: _Target) -> None:
    with _open_tar(path) as archive:
        for entry in archive:
            target.count(entry.size)
            if entry.issym() or entry.islnk():
                target.link(entry.name, entry.linkname, relative=entry.issym())
            elif entry.isfile() and (content := archive.extractfile(entry)):
                target.write(entry.name, content)
            elif not entry.isdir():
                raise target.refusal(f"holds '{entry.name}', which is a device or a pipe")
