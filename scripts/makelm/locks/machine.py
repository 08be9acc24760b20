"""Tells whether a process on this machine lives, without `flock` and without process ids.

The process binds an abstract Unix socket, which has no file, carries no data and goes with it.
Unlike a process id, that means the same in makelm's containers, which share the host's network.
"""

import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path

UNKNOWN = "unknown"


def read_proc(name: str) -> str:
    try:
        return os.fsdecode(Path("/proc", name).read_bytes())
    except OSError:
        return ""


def boot_id() -> str:
    return read_proc("sys/kernel/random/boot_id").strip()


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def identity() -> str:
    """Equal for processes that see the same abstract sockets."""
    with suppress(OSError):
        if boot := boot_id():
            return short_hash(f"{boot} {Path('/proc/self/ns/net').readlink()}")
    return UNKNOWN


def bind(name: str) -> socket.socket | None:
    """None where there are no abstract sockets."""
    with suppress(OSError), _socket() as beacon:
        beacon.bind(f"\0makelm-{name}")
        return beacon.dup()
    return None


def is_bound(name: str) -> bool | None:
    """None if it can't be told."""
    try:
        with _socket() as asking:
            asking.connect(f"\0makelm-{name}")
    except ConnectionRefusedError:
        return False
    except OSError:
        return None
    return True


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
