"""Sees to it that a step reads the files that were hashed, from its start to its end."""

import os
from dataclasses import dataclass
from pathlib import Path

from makelm.errors import UserError
from makelm.planning.content import ContentCache
from makelm.planning.model_files import LISTINGS
from makelm.planning.steps import Local, Stored, digest_of
from makelm.store.manifest import Manifest
from makelm.store.store import MANIFEST, Store


class Disturbed(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} changed after this run was planned, so nothing made from it since is kept. "
            "Run the study again."
        )


@dataclass(frozen=True)
class _Stamp:
    size: int
    modified: int
    changed: int
    attributes: tuple[int, ...]
    """What moves `changed` without a write: a new hard link, say, or `chmod`."""

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        try:
            # Until a file is opened, NFS may go by what it knew of it a minute ago.
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise Disturbed(path) from None
        except OSError as error:
            raise UserError(f"{path} can't be read: {error.strerror}.") from None
        try:
            seen = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        attributes = (seen.st_nlink, seen.st_mode, seen.st_uid, seen.st_gid)
        return cls(seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns, attributes)

    def was_written(self, before: "_Stamp") -> bool:
        return (self.size, self.modified) != (before.size, before.modified)

    def was_replaced(self, before: "_Stamp") -> bool:
        """Moved away and back, or written by a tool that restores the time."""
        is_explained = self.was_written(before) or self.attributes != before.attributes
        return self.changed != before.changed and not is_explained


class Watch:
    """Checksums can't tell of a file that was changed and changed back. Its times do."""

    def __init__(self, store: Store, content: ContentCache) -> None:
        self._store, self._content = store, content
        self._sources: list[Local] = []
        self._local: dict[Path, _Stamp] = {}
        self._folders: dict[Path, _Stamp] = {}
        self._stored: dict[Path, _Stamp] = {}

    @property
    def num_local_files(self) -> int:
        return len(self._local)

    def add_local(self, source: Local) -> None:
        paths = [Path(source.root, name) for name in source.files]
        # Stamps first: a change after them shows in them, and one before them in the checksums.
        self._local |= {path: _Stamp.of(path) for path in paths}
        folders = {Path(source.root), *(path.parent for path in paths)} - {*paths}
        self._folders |= {path: _Stamp.of(path) for path in folders if os.access(path, os.R_OK)}
        self._sources.append(source)
        self._check_content(source)

    def add_stored(self, source: Stored, manifest: Manifest) -> None:
        """Checksums only files that were written after their manifest. `verify` reads them all."""
        folder = self._store.folder(source)
        sealed = (folder / MANIFEST).stat().st_mtime_ns
        for name, listed in manifest.outputs.items():
            path = folder / name
            if not f"{name}/".startswith(f"{source.subpath}/".lstrip("/")) or not path.exists():
                continue
            stamp = self._stored[path] = _Stamp.of(path)
            if stamp.size != listed["bytes"] or (
                stamp.modified > sealed and self._content.checksum(path) != listed["checksum"]
            ):
                raise UserError(
                    f"{path} has changed since it was stored. Run 'makelm verify', and then the "
                    "study again."
                )

    def digest(self) -> str:
        """Differs after anything has happened to a local file."""
        return digest_of([[s.size, s.modified, s.changed] for s in self._local.values()])

    def check(self) -> None:
        for path, before in self._stored.items():
            if _Stamp.of(path).was_written(before):
                raise Disturbed(path)
        for stamps in (self._local, self._folders):
            for path, before in stamps.items():
                now = stamps[path] = _Stamp.of(path)
                # A folder is written to whenever it gains a file, which may be of no concern.
                if now.was_replaced(before) or (stamps is self._local and now.was_written(before)):
                    stamps[path] = before
                    raise Disturbed(path)
        for source in self._sources:
            self._check_content(source)

    def _check_content(self, source: Local) -> None:
        paths = [Path(source.root, name) for name in source.files]
        # A library reads what it finds in such a folder, also a file that came after planning.
        if source.listing in LISTINGS:
            for path in set(LISTINGS[source.listing](Path(source.root))) - set(paths):
                raise Disturbed(path)
        for path, expected in zip(paths, source.checksums, strict=True):
            if self._content.checksum(path) != expected:
                raise Disturbed(path)
