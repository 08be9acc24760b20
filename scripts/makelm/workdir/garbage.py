"""Finds what nothing in a workdir uses any more. Where that is in doubt, it stays."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from makelm.errors import UserError, suggest
from makelm.files import locked
from makelm.launch.launch import Launch
from makelm.store.published import read_record, results_folder
from makelm.store.store import MANIFEST, Store, remove
from makelm.study.builder import every_step
from makelm.study.steps import Stored
from makelm.workdir.activity import StudyRecord, is_running, jobs_of, launches, study_records


@dataclass(frozen=True)
class Unused:
    path: Path
    description: str
    size_bytes: int
    step: Stored | None = None


@dataclass
class Garbage:
    kept: list[StudyRecord]
    forgotten: list[StudyRecord]
    unused: list[Unused] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why it can't be told which steps are unused, so that none is."""


def find_garbage(store: Store, forget: Collection[Path] = ()) -> Garbage:
    records = study_records(store)
    known = {record.config.resolve() for record in records}
    for config in forget:
        if config.resolve() not in known:
            cure = suggest(config, [record.config for record in records])
            raise UserError(f"{config} is no study of this workdir. {cure}")
    forgotten = [r for r in records if r.config.resolve() in map(Path.resolve, forget)]
    garbage = Garbage([record for record in records if record not in forgotten], forgotten)
    if not records:
        garbage.doubts.append("no study is recorded here. Run yours first.")
    running = {step.key for step in store.stored() if is_running(store, step)}
    every_launch = launches(store)
    # Cluster jobs outlive their launcher, and may belong to a study that was edited since.
    busy = [launch for launch in every_launch if running and running & _keys_of(launch)]
    used = running | _shown_in_results(store) | _used_by_studies(store, garbage)
    used = _with_linked_trials(store, used.union(*map(_keys_of, busy)))
    if not garbage.doubts:
        for step in store.stored():
            if step.key not in used:
                garbage.unused.append(_unused(store.folder(step), _describe(store, step), step))
    for path in sorted((store.workdir / "retired").glob("*")):
        garbage.unused.append(_unused(path, "set aside by --redo or verify"))
    for launch in every_launch[:-1]:
        if launch not in busy:
            garbage.unused.append(_unused(launch.folder, "an earlier launch's plan and job logs"))
    return garbage


def remove_garbage(store: Store, garbage: Garbage) -> None:
    """The caller holds the workdir's lock, and has held it since before `find_garbage`."""
    for record in garbage.forgotten:
        record.path.unlink()
    for item in garbage.unused:
        if item.step is None:
            remove(item.path)
            continue
        with locked(store.lock_path(item.step)):
            # The manifest goes first, so that after a kill no torso passes for a finished step.
            if not item.path.is_symlink():
                (item.path / MANIFEST).unlink(missing_ok=True)
            remove(item.path)


def _used_by_studies(store: Store, garbage: Garbage) -> set[str]:
    """What each study used when it last ran, and what its file asks for now."""
    used = set()
    for record in garbage.kept:
        used |= {step.key for step in record.steps}
        try:
            used |= every_step(record.config, store.workdir).keys()
        except UserError as error:
            garbage.doubts.append(
                f"what {record.config} needs can't be told. {error}\n  Mend it; or, if it has "
                f"moved, run it from its new place, then add: --forget {record.config}"
            )
    return used


def _keys_of(launch: Launch) -> set[str]:
    steps = [step for job in jobs_of(launch) for step in job.steps]
    return {source.key for step in steps for source in (step, *step.parents)}


def _shown_in_results(store: Store) -> set[str]:
    """The published report, and each step that a link in `results/` leads into."""
    keys = {read_record(store.workdir)["key"] or ""}
    stages = {path.resolve() for path in store.root.glob("*/")}
    for link in _files(results_folder(store.workdir)):
        if link.is_symlink():
            target = Path(os.path.realpath(link))
            keys |= {part.name for part in (target, *target.parents) if part.parent in stages}
    return keys


def _with_linked_trials(store: Store, keys: set[str]) -> set[str]:
    """A selection's folder only links to the trials that it chose."""
    folders = (store.folder(Stored("evaluate", key)) for key in keys if key)
    return keys | {
        link.readlink().name for folder in folders for link in folder.glob("*") if link.is_symlink()
    }


def _describe(store: Store, step: Stored) -> str:
    try:
        manifest = store.manifest(step)
    except UserError:
        return "with a manifest that can't be read"
    return f"{manifest.name}, from {manifest.started[:10]}" if manifest else "unfinished"


def _unused(path: Path, description: str, step: Stored | None = None) -> Unused:
    paths: Iterable[Path] = _files(path) if path.is_dir() and not path.is_symlink() else [path]
    return Unused(path, description, sum(file.lstat().st_size for file in paths), step)


def _files(folder: Path) -> Iterator[Path]:
    """Files and links at any depth. No link is followed."""
    for parent, subfolders, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)
        yield from filter(Path.is_symlink, (Path(parent, name) for name in subfolders))
