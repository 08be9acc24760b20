"""A lease on the lock FOLDER/NAME: an empty file in FOLDER/.leases/NAME/, named for its holder.

Nodes cache contents, times and listings, so every decision is an operation that the file server
makes atomic. `mkdir` admits one exclusive holder. Renewing renames the file and taking over
unlinks it, each by its exact name, so of these two only one can succeed.
"""

import errno
import os
import platform
import re
import time
import uuid
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Self

from makelm.locks import machine

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 120.0
"""Twice as long as NFS and LLIO may show an old listing."""
WATCH_SECONDS = 15.0
"""A lease that has expired by the clocks, which may differ, is still watched for this long."""

_LEASES = ".leases"
_NAME = re.compile(r"(shared|exclusive),(\w+),(\w+),(\w+),(\d+),(\d+),(\d+),(.*)")
# ESTALE: another node has removed the folder that this one remembers.
_GONE = (errno.ENOENT, errno.ESTALE)


@dataclass(frozen=True)
class Holder:
    mode: str
    token: str
    machine: str
    flock_scope: str
    renewals: int
    renewed_at: int
    """Unix seconds, by the holder's clock."""
    pid: int
    host: str

    @property
    def name(self) -> str:
        return ",".join(map(str, astuple(self)))

    @property
    def shared(self) -> bool:
        return self.mode == "shared"

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


def lease_folder(path: Path) -> Path:
    return path.parent / _LEASES / path.name


def leased_paths(folder: Path) -> list[Path]:
    return [folder / name for name in _names(folder / _LEASES)]


def holders(path: Path) -> list[Holder]:
    """Every listed holder, alive or not."""
    matches = filter(None, map(_NAME.fullmatch, _names(lease_folder(path))))
    return [Holder(m[1], m[2], m[3], m[4], int(m[5]), int(m[6]), int(m[7]), m[8]) for m in matches]


def beacon_name(path: Path, token: str) -> str:
    # With the inode, the holder of a workdir doesn't also hold copies of it.
    return f"{token}-{path.stat().st_ino}"


def revoke(path: Path, holder: Holder) -> bool:
    """False if it has been renewed or removed since it was listed."""
    try:
        (lease_folder(path) / holder.name).unlink()
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return False
    return True


class Lease:
    def __init__(self, path: Path, *, shared: bool, flock_scope: str) -> None:
        self.path = path.absolute()
        self._folder, token = lease_folder(self.path), uuid.uuid4().hex[:16]
        self._beacon = machine.bind(beacon_name(path, token))
        self.holder = Holder(
            "shared" if shared else "exclusive", token,
            machine.identity() if self._beacon else machine.UNKNOWN, flock_scope, 0, 0,
            os.getpid(), re.sub(r"[^A-Za-z0-9.-]", "-", platform.node())[:64],
        )  # fmt: skip
        self._renewed = _clocks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        if self._beacon:
            self._beacon.close()

    def conflicts(self) -> list[Holder]:
        own = self.holder
        others = (holder for holder in holders(self.path) if holder.token != own.token)
        return [holder for holder in others if not (holder.shared and own.shared)]

    def try_acquire(self) -> bool:
        self._folder.parent.mkdir(exist_ok=True)
        self._renewed, self.holder = _clocks(), self._next(self.holder)
        try:
            self._folder.mkdir(exist_ok=self.holder.shared)
            (self._folder / self.holder.name).touch(exist_ok=False)
        except OSError as error:
            if error.errno not in (errno.EEXIST, *_GONE):
                raise
            self._remove_abandoned_folder()
            return False
        # Each writes its name before it looks, so of two contenders at least one sees the other.
        if self.conflicts():
            self.release()
            return False
        return True

    def renew(self) -> bool:
        """False if the lease is no longer there."""
        started = _clocks()
        # NFS may repeat a rename that succeeded, and then report that it failed.
        if self._rename(self.holder) or any(map(self._rename, self._listed())):
            self._renewed = started
            return True
        return False

    def is_overdue(self) -> bool:
        """While this is false, nobody can have watched it for long enough to take it over."""
        age = max(now - then for now, then in zip(_clocks(), self._renewed, strict=True))
        return age > (RENEW_SECONDS + WATCH_SECONDS) / 2

    def release(self) -> None:
        if self.holder.pid != os.getpid():
            return  # A forked child.
        with suppress(OSError):  # It then expires.
            if not revoke(self.path, self.holder):
                for holder in self._listed():
                    revoke(self.path, holder)
            self._folder.rmdir()

    def _remove_abandoned_folder(self) -> None:
        """A holder that ended may leave it empty, or with files that a file browser made."""
        for name in _names(self._folder):
            if not _NAME.fullmatch(name):
                (self._folder / name).unlink(missing_ok=True)
        try:
            self._folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, *_GONE):
                raise

    def _listed(self) -> list[Holder]:
        return [holder for holder in holders(self.path) if holder.token == self.holder.token]

    def _rename(self, holder: Holder) -> bool:
        renewed = self._next(holder)
        try:
            (self._folder / holder.name).rename(self._folder / renewed.name)
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return False
        self.holder = renewed
        return True

    @staticmethod
    def _next(holder: Holder) -> Holder:
        return replace(holder, renewals=holder.renewals + 1, renewed_at=int(time.time()))


def _clocks() -> tuple[float, float]:
    """The first stands still while the machine sleeps, and the second may be set back."""
    return time.monotonic(), time.time()


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return []
