"""File operations that survive a kill."""

import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_guards: list[tuple[Path, Callable[[], None]]] = []


def sync(path: Path) -> None:
    """Force a file or a folder's listing to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary file name that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        sync(temporary)
        for folder, check in _guards:
            if path.is_relative_to(folder):
                check()
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def guarded(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """Within this, an atomic write below `folder` takes effect only if `check` doesn't raise."""
    _guards.append((folder, check))
    try:
        yield
    finally:
        _guards.pop()


def link_or_copy(source: Path, target: Path) -> None:
    """The source stays, for the next attempt if this one is killed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def recorded_time(path: Path) -> float:
    """When a JSON file that begins with its `time` was written. A copy has a later date."""
    with path.open("rb") as handle:
        recorded = re.match(rb'\{\s*"time": ([\d.]+),', handle.read(64))
    written = path.stat().st_mtime
    return min(written, float(recorded[1])) if recorded else written


def follow_umask(path: Path) -> None:
    """Open up a file that a library has made private, as safetensors does. Its folder's mode tells
    what the umask or a default ACL grants."""
    status = path.lstat()
    # Another name of the file may be the user's own.
    if status.st_mode == stat.S_IFREG | 0o600 and status.st_nlink == 1:
        with suppress(OSError):  # Some file systems have no modes.
            path.chmod(path.parent.stat().st_mode & 0o666)


def refresh(folder: Path) -> None:
    """Have this node see what others put in `folder`. Until it is listed, NFS and LLIO may go by
    what they found there up to a minute ago."""
    with suppress(FileNotFoundError):
        list(folder.iterdir())


def write_lines(path: Path, values: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8") as handle:
        for value in values:
            handle.write(json.dumps(value, allow_nan=False) + "\n")


def read_lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as handle:
        yield from map(json.loads, handle)
