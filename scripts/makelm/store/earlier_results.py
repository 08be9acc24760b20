"""Keeps a study's results as `results-NAME/` when another study takes over `results/`."""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from makelm.files import atomic, read_json, write_json
from makelm.locks import locked
from makelm.store.store import Store
from makelm.store.studies import RECORD, read_record, results_folder, study_records

log = logging.getLogger(__name__)


@contextmanager
def showing(store: Store, study: Path) -> Iterator[None]:
    """Within this, `study`'s results are written to the results folder."""
    results = results_folder(store.workdir)
    with locked(store.root / "locks" / "shown-study"):
        record = read_record(store.workdir)
        shown = _study_shown(store, record)
        if shown and shown.resolve() != study.resolve():
            kept = _keep(results, record["files"], shown)
            log.info("The results of %s stay in %s.", shown, kept)
        _retire_copies(store, record["files"])
        yield
        write_json(results / RECORD, read_record(store.workdir) | {"study": str(study)})
        for folder, (owner, files) in earlier_results(store.workdir).items():
            if owner.resolve() == study.resolve():
                _remove(folder, files)


def earlier_results(workdir: Path) -> dict[Path, tuple[Path, list[str]]]:
    """Each such folder, with its study's file and the files that makelm put there."""
    found = {}
    for path in sorted(workdir.glob(f"results-*/{RECORD}")):
        with suppress(OSError, ValueError, KeyError):
            # A folder that the user has copied or renamed is the user's.
            if (record := read_json(path))["kept_as"] == path.parent.name:
                found[path.parent] = Path(record["study"]), record["files"]
    return found


def remove_dead_links(store: Store) -> None:
    """To steps that were cleaned away. They would make `cp -rL` fail."""
    for folder, (_, files) in earlier_results(store.workdir).items():
        for path in (folder / name for name in files):
            if path.is_symlink() and not path.exists():
                path.unlink()


def _study_shown(store: Store, record: dict[str, Any]) -> Path | None:
    if "study" in record:
        return Path(record["study"])
    for study in reversed(study_records(store)):  # Release 0.1.0 noted only the report's key.
        if any(step.key == record["key"] for step in study.steps):
            return study.config
    return None


def _keep(results: Path, files: list[str], study: Path) -> Path:
    """Beside `results`, so that relative paths in the files still hold."""
    own = {
        one: names for one, (of, names) in earlier_results(results.parent).items() if of == study
    }
    names = (f"results-{study.stem}{f'-{n}' * (n > 1)}" for n in count(1))
    free = (path for path in map(results.with_name, names) if not os.path.lexists(path))
    folder = next(iter(own), None) or next(free)
    _remove(folder, own.get(folder, []))
    write_json(folder / RECORD, {"study": str(study), "kept_as": folder.name, "files": files})
    for source, target in ((results / name, folder / name) for name in files):
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(target):
            continue
        if source.is_file() and not source.is_symlink():
            with atomic(target) as temporary:
                shutil.copyfile(source, temporary)
        elif source.is_symlink() and source.exists():
            target.symlink_to(os.path.relpath(source.resolve(), target.parent.resolve()))
        elif source.is_dir():
            shutil.move(source, target)
    return folder


def _retire_copies(store: Store, files: list[str]) -> None:
    """Copying a workdir with `cp -rL` leaves folders where the report puts its links."""
    results = results_folder(store.workdir)
    copies = [n for n in files if (results / n).is_dir() and not (results / n).is_symlink()]
    home = store.workdir / "retired" / f"{time.strftime('%Y%m%d-%H%M%S')}-results"
    for name in copies:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(results / name, home / name)
    if copies:
        log.info("%s had copies in place of its links. They are now in %s.", results, home)


def _remove(folder: Path, files: list[str]) -> None:
    """Whatever the user has added stays."""
    for path in (folder / name for name in (*files, RECORD)):
        if path.is_symlink() or path.is_file():
            path.unlink()
        for parent in path.relative_to(folder.parent).parents[:-1]:
            with suppress(OSError):
                (folder.parent / parent).rmdir()
