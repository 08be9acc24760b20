"""Lists the files that are opened below a folder, also by native code, through Linux's inotify."""

import ctypes
import os
import struct
from contextlib import contextmanager, suppress
from pathlib import Path

_OPEN, _OVERFLOW, _IS_FOLDER = 0x20, 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")


@contextmanager
def opened_files(root):
    """The set is filled when the block ends. Folders made meanwhile are not watched."""
    libc, opened = ctypes.CDLL(None, use_errno=True), set()
    descriptor = libc.inotify_init1(os.O_NONBLOCK)
    assert descriptor >= 0, os.strerror(ctypes.get_errno())
    try:
        folders = [parent for parent, _, _ in os.walk(root)]
        watched = {
            libc.inotify_add_watch(descriptor, os.fsencode(one), _OPEN): one for one in folders
        }
        assert -1 not in watched, os.strerror(ctypes.get_errno())
        yield opened
        events = b""
        with suppress(BlockingIOError):
            while True:
                events += os.read(descriptor, 1 << 20)
    finally:
        os.close(descriptor)
    offset = 0
    while offset < len(events):
        watch, mask, _, length = _EVENT.unpack_from(events, offset)
        offset += _EVENT.size + length
        assert not mask & _OVERFLOW
        if mask & _OPEN and not mask & _IS_FOLDER:
            name = events[offset - length : offset].rstrip(b"\0")
            opened.add(Path(watched[watch], os.fsdecode(name)))
