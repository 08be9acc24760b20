"""What a workdir's studies, running jobs and results use: steps by key, and folders by name."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from makelm.errors import UserError
from makelm.store.published import read_record, results_folder
from makelm.store.store import Store
from makelm.study.steps import Local, Step, Stored


def used_by_steps(store: Store, steps: Iterable[Step]) -> set[str]:
    """The steps, their parents, and what they read by path, such as `results/models/NAME`."""
    used: set[str] = set()
    read: dict[tuple[str, str], Local] = {}
    for step in steps:
        used.add(step.key)
        for source in step.inputs.values():
            if isinstance(source, Local):
                read[source.root, source.digest] = source
            else:
                used.add(source.key)
    paths = (Path(source.root, name) for source in read.values() for name in source.files)
    return used | _folders_holding(store, paths)


def used_by_results(store: Store) -> set[str]:
    """The published report, each step that it shows, and what links in `results/` lead into."""
    links = filter(Path.is_symlink, files_in(results_folder(store.workdir)))
    used = _folders_holding(store, links)
    if key := read_record(store.workdir)["key"]:
        used.add(key)
        with suppress(UserError):
            if report := store.manifest(Stored("report", key)):
                used.update(report.settings["steps"])
    return used


def with_linked_trials(store: Store, used: set[str]) -> set[str]:
    """A selection's folder only links to the trials that it chose."""
    folders = (store.folder(Stored("evaluate", key)) for key in used)
    return used | {
        link.readlink().name for folder in folders for link in folder.glob("*") if link.is_symlink()
    }


def files_in(folder: Path) -> Iterator[Path]:
    """Files and links at any depth. No link is followed."""
    for parent, subfolders, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)
        yield from filter(Path.is_symlink, (Path(parent, name) for name in subfolders))


def size_of(path: Path) -> int:
    paths = files_in(path) if path.is_dir() and not path.is_symlink() else [path]
    size_bytes = 0
    for file in paths:
        with suppress(FileNotFoundError):  # A running job's temporary file.
            size_bytes += file.lstat().st_size
    return size_bytes


def _folders_holding(store: Store, paths: Iterable[Path]) -> set[str]:
    """The names of the stored or retired folders in which these paths end, links followed."""
    homes = {home.resolve() for home in (*store.root.glob("*/"), store.workdir / "retired")}
    folders = {Path(os.path.realpath(path)) for path in paths}
    folders |= {parent for path in folders for parent in path.parents}
    return {folder.name for folder in folders if folder.parent in homes}
