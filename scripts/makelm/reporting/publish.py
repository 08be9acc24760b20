"""Shows a finished report in `WORKDIR/results`, replacing only what makelm put there."""

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from makelm.errors import UserError
from makelm.files import atomic
from makelm.store.published import read_record, results_folder, write_record

log = logging.getLogger(__name__)


def publish(
    workdir: Path, key: str | None, copies: Mapping[str, Path], links: Mapping[str, Path]
) -> None:
    """Without a `key` the results count as unfinished, and the next run writes them again."""
    results = results_folder(workdir)
    names, earlier = {*copies, *links}, set(read_record(workdir)["files"])
    for name in sorted(names - earlier):
        _spare(results / name)
    # First, so that after a kill nothing here passes for current, or is forgotten.
    write_record(workdir, None, list(names | earlier))
    for name in earlier - names:
        if (results / name).is_symlink() or (results / name).is_file():
            (results / name).unlink()
        with suppress(OSError):
            (results / name).parent.rmdir()
    for name, source in copies.items():
        with atomic(results / name) as temporary:
            shutil.copyfile(source, temporary)
    for name, target in links.items():
        link = results / name
        if link.is_dir() and not link.is_symlink():
            raise UserError(f"{link} is a folder, and makelm puts a link there. Move it away.")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent.resolve()))
    write_record(workdir, key, list(names))


def _spare(path: Path) -> None:
    """The workdir is often the user's own folder, which may have had results before."""
    if path.is_file() and not path.is_symlink():
        names = (path.with_name(f"{path.stem}.before-{n}{path.suffix}") for n in count(1))
        free = next(name for name in names if not os.path.lexists(name))
        path.rename(free)
        log.warning("Warning: %s was not makelm's, so it is now %s.", path, free.name)
