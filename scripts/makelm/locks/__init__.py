"""Locks that hold across the nodes of a shared file system, and need no unlocking after a crash.

A lock is two things. Its `flock` dies with its process, but on many clusters reaches no further
than one node or job. Its lease is seen everywhere, but outlives a killed process until others can
tell that this one is gone.
"""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from makelm.locks import fence, flocks, liveness
from makelm.locks.lease import Lease, holders, leased_paths

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def locked(
    path: Path,
    *,
    shared: bool = False,
    when_busy: Callable[[], None] = lambda: None,
    frees_space: bool = False,
) -> Iterator[None]:
    """Hold the lock on `path`. If a live process has it, call `when_busy` (which may raise), then
    wait. A process whose lock is taken over, as after a long suspension, exits.

    With `frees_space`, a disk too full for a lease is not an error.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    when_busy = cache(when_busy)  # Called at most once.
    with ExitStack() as held:
        handle = held.enter_context(path.open("a+"))
        scope = flocks.acquire(handle, shared=shared, when_busy=when_busy)
        lease = held.enter_context(Lease(path, shared=shared, flock_scope=scope))
        try:
            liveness.acquire(lease, when_busy)
        except OSError as error:
            if error.errno not in _NO_SPACE or not (frees_space or flocks.spans_nodes(scope)):
                raise
        else:
            held.enter_context(fence.keeping(lease))
        yield


def is_locked(path: Path, *, or_shared: bool = False) -> bool:
    """Whether a living process holds the exclusive lock on `path`, or with `or_shared` any.

    A dead one on a node that `flock` doesn't reach counts until its lease has expired.
    """
    found = [holder for holder in holders(path) if or_shared or not holder.shared]
    scope = flocks.probe(path, or_shared=or_shared, find_scope=bool(found))
    return scope is None or any(liveness.is_current(path, holder, scope) for holder in found)


def remove_dead_leases(folder: Path) -> None:
    """Of the locks in `folder`. Each would otherwise stay until its lock is next taken."""

    def skip() -> None:
        raise BlockingIOError

    for path in leased_paths(folder):
        if not is_locked(path, or_shared=True):
            with suppress(BlockingIOError), locked(path, when_busy=skip, frees_space=True):
                pass
