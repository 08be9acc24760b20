"""Renews this process's leases, and ends the process before it writes under one that it has lost.

A process that was suspended, or whose native code kept the GIL, can't know whether its lease was
taken over meanwhile. So with a renewal overdue, it renews before it goes on.
"""

import _thread
import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from makelm.locks import lease as leases
from makelm.locks.flocks import spans_nodes
from makelm.locks.lease import Lease

_CHANGES = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}
_CHANGES |= {"os.link", "os.symlink", "os.truncate"}


class _Held:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.leases: list[Lease] = []
        # Reentrant, for signal handlers and for the audit hook, which a renewal sets off too.
        self.mutex = threading.RLock()
        self.renewing = False
        self.exiting = False


_held = _Held()
os.register_at_fork(after_in_child=_held.reset)


@contextmanager
def keeping(lease: Lease) -> Iterator[None]:
    _release_at_exit()
    _confirm_on_sigcont()
    if not spans_nodes(lease.holder.flock_scope):
        _confirm_before_changes()
    done = threading.Event()
    _held.leases.append(lease)
    try:
        threading.Thread(target=_heartbeat, args=(lease, done), name="lease", daemon=True).start()
        yield
    finally:
        done.set()
        with _held.mutex, suppress(ValueError):
            _held.leases.remove(lease)


def confirm() -> None:
    """Returns only if this process still has all its locks."""
    for lease in list(_held.leases):
        while lease.is_overdue() and _renew(lease):
            pass
    # Checked last: a thread that ends the process sets this, and then empties the list above.
    if _held.exiting:
        with _held.mutex:  # That thread keeps it to the end, so all others stop here.
            pass


@functools.cache
def _release_at_exit() -> None:
    """Or other nodes wait until the leases expire. Workers and their ranks end with `os._exit`,
    from any thread, and that has no hooks of its own."""
    exit_now = os._exit

    def release_and_exit(status: int) -> NoReturn:
        try:
            _held.mutex.acquire()
            _held.exiting = True
            _release_all()
        finally:
            exit_now(status)

    os._exit = release_and_exit
    atexit.register(_release_all)


def _release_all() -> None:
    with _held.mutex:
        while _held.leases:
            _held.leases.pop().release()


def _renew(lease: Lease) -> bool:
    with _held.mutex:
        if _held.renewing or lease not in _held.leases:
            return False
        _held.renewing = True
        try:
            renewed = lease.renew()
            # Without the lock's file, its folder was moved or deleted, and has no new holder.
            if not renewed and lease.path.exists():
                _exit(lease)
            return renewed
        finally:
            _held.renewing = False


def _exit(lease: Lease) -> None:
    message = (
        f"makelm: the lock {lease.path} was taken over while this process was suspended or cut "
        "off. It stops here, and leaves the work to the new holder.\n"
    )
    try:
        os.write(2, os.fsencode(message))
    finally:
        os._exit(os.EX_TEMPFAIL)  # Unwinding would flush, clean up and record a failure.


def _heartbeat(lease: Lease, done: threading.Event) -> None:
    while not done.wait(leases.RENEW_SECONDS):
        if lease.is_overdue() and signal.getsignal(signal.SIGCONT) is _on_sigcont:
            _thread.interrupt_main(signal.SIGCONT)  # It waits there until the answer is in.
        with suppress(OSError):  # The file server may be back for the next one.
            _renew(lease)


def _on_sigcont(*_: Any) -> None:
    with suppress(OSError):
        confirm()


def _confirm_on_sigcont() -> None:
    """This stops the main thread before its next line, so also before writes to open files."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGCONT) == signal.SIG_DFL:
        signal.signal(signal.SIGCONT, _on_sigcont)
        signal.siginterrupt(signal.SIGCONT, False)


@functools.cache
def _confirm_before_changes() -> None:
    """For other threads, and for a frozen cgroup or a paused machine, which get no signal."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGES and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            confirm()

    sys.addaudithook(hook)
