"""`flock`, and its scope: two processes whose scopes are equal see each other's flocks."""

import errno
import fcntl
import functools
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from makelm.locks import machine

NO_SCOPE = "none"
"""Nothing can be concluded from this process's flocks."""

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
# One kernel at a time mounts these, so whoever else saw one as its own disk is here or is dead.
_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "ecryptfs"}


def acquire(handle: IO[str], *, shared: bool, when_busy: Callable[[], None]) -> str:
    """Wait for the flock, where there are any, and return its scope."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        granted = _flock(handle, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        when_busy()
        granted = _flock(handle, mode)
    return _scope(Path(handle.name)) if granted else NO_SCOPE


def probe(path: Path, *, or_shared: bool, find_scope: bool) -> str | None:
    """None if the flock is taken. Else, with `find_scope`, the scope in which it is free."""
    try:
        with path.open("r+" if or_shared else "r") as handle:
            mode = fcntl.LOCK_EX if or_shared else fcntl.LOCK_SH
            granted = _flock(handle, mode | fcntl.LOCK_NB)
            return _scope(path) if granted and find_scope else NO_SCOPE
    except BlockingIOError:
        return None
    except FileNotFoundError:
        return NO_SCOPE
    except OSError:
        if not or_shared:
            raise
        # A read-only workdir, where only an exclusive flock can be seen.
        return probe(path, or_shared=False, find_scope=False)


def spans_nodes(scope: str) -> bool:
    """Whether it takes in every process that has the file system mounted in the same way."""
    return scope in ("disk", "nfs", "lustre", "ceph")


def _flock(handle: IO[str], operation: int) -> bool:
    """False where the mount has no flocks."""
    try:
        fcntl.flock(handle, operation)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _scope(path: Path) -> str:
    """The caller was granted a flock on `path`, which must now keep out a second one."""
    # Fujitsu's LLIO keeps a flock within one job, whatever lies beneath it.
    if "PJM_JOBID" in os.environ:
        return NO_SCOPE
    try:
        with path.open("r+" if os.access(path, os.W_OK) else "r") as second:
            _flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return _scope_of_folder(path.parent.absolute())
    except OSError:
        pass
    return NO_SCOPE


@functools.cache
def _scope_of_folder(folder: Path) -> str:
    this_node = machine.short_hash(machine.boot_id() or platform.node())
    return mount_scope(folder.resolve(), machine.read_proc("self/mounts")) or this_node


def mount_scope(folder: Path, mounts: str) -> str | None:
    """By the table of mounts. None where a flock may stay on its node, as under GPFS."""
    kind, options, depth = "", set[str](), 0
    for escaped, its_kind, its_options in re.findall(r"(?m)^[^ ]* ([^ ]+) (\S+) (\S+)", mounts):
        point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            kind, options, depth = its_kind, set(its_options.split(",")), len(point.parts)
    if kind in ("nfs", "nfs4"):
        return None if options & {"nolock", "local_lock=all", "local_lock=flock"} else "nfs"
    if kind == "ceph" or (kind == "lustre" and "flock" in options):
        return kind
    return "disk" if kind in _DISKS else None
