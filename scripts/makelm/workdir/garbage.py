"""Finds what nothing in a workdir uses any more. Where that is in doubt, it stays."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from makelm.errors import UserError, suggest
from makelm.launch.launch import Launch
from makelm.locks import locked, remove_dead_leases
from makelm.planning.graph import every_step
from makelm.planning.steps import STAGES, Local, Step, Stored
from makelm.store.builds import KEY, RETIRED_NAME, read_build
from makelm.store.earlier_results import remove_dead_links
from makelm.store.store import MANIFEST, Store, remove
from makelm.store.studies import StudyRecord, read_record, results_folder, study_records
from makelm.store.trunks import step_of, trunk_folders, trunks_folder
from makelm.store.twins import Twins, may_have_twin
from makelm.workdir.activity import cluster_jobs, is_running, jobs_of, launches


def used_by_steps(store: Store, steps: Iterable[Step]) -> set[str]:
    """The steps, their parents, what they read by path, such as `results/models/NAME`, and what
    those that are yet to run may reuse."""
    steps = list(steps)
    used = _possible_twins(store, steps)
    read: dict[tuple[str, str], Local] = {}
    for step in steps:
        used.add(step.key)
        used.update(map(_trunk_mark, trunk_folders(store, step)))
        for source in step.inputs.values():
            if isinstance(source, Local):
                read[source.root, source.digest] = source
            else:
                used.add(source.key)
    paths = (Path(source.root, name) for source in read.values() for name in source.files)
    return used | _folders_holding(store, paths)


def _trunk_mark(folder: Path) -> str:
    """Its name among the used. A step may bear the same one."""
    return f"trunks/{folder.name}"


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
    return sum(status.st_size for status in _statuses(path))


def _statuses(path: Path) -> Iterator[os.stat_result]:
    for file in files_in(path) if path.is_dir() and not path.is_symlink() else [path]:
        with suppress(FileNotFoundError):  # A running job's temporary file.
            yield file.lstat()


class Sizes:
    """The space that removing folders frees. A file with hard links goes only with the last."""

    def __init__(self) -> None:
        self._links_seen: Counter[tuple[int, int]] = Counter()

    def freed_by(self, path: Path) -> int:
        """After the paths that were asked about before."""
        size_bytes = 0
        for status in _statuses(path):
            self._links_seen[status.st_dev, status.st_ino] += 1
            if self._links_seen[status.st_dev, status.st_ino] >= status.st_nlink:
                size_bytes += status.st_size
        return size_bytes


def _possible_twins(store: Store, steps: list[Step]) -> set[str]:
    """Their folders' names, and those of the steps whose manifests say what they were made from."""
    missing = [
        step
        for step in steps
        if may_have_twin(step) and not (store.folder(step.output()) / MANIFEST).exists()
    ]
    twins, names = Twins(store), set()
    pending = [build for builds in twins.alike(missing, {}).values() for build in builds]
    while pending:
        build = pending.pop()
        if build.folder.name not in names:
            names.add(build.folder.name)
            stored = (one for one in build.manifest.inputs.values() if "key" in one)
            pending += filter(None, map(twins.builds.of_input, stored))
    return names


def _folders_holding(store: Store, paths: Iterable[Path]) -> set[str]:
    """The names of the stored or retired folders in which these paths end, links followed."""
    homes = {home.resolve() for home in (*store.root.glob("*/"), store.workdir / "retired")}
    folders = {Path(os.path.realpath(path)) for path in paths}
    folders |= {parent for path in folders for parent in path.parents}
    return {folder.name for folder in folders if folder.parent in homes}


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
    also_kept: list[Path] = field(default_factory=list)
    """Study files in the workdir that have not run there."""
    unused: list[Unused] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why it can't be told what is unused, so that nothing is."""
    trunk_bytes: int = 0
    """In the trunks that stay."""
    sizes: Sizes = field(default_factory=Sizes)


def find_garbage(store: Store, forget: Collection[Path] = (), *, trunks: bool = False) -> Garbage:
    """With `trunks`, also those that a study could go on from, unless a launch is at work."""
    garbage = _sort_studies(store, forget)
    used = _used_by_studies(store, garbage) | used_by_results(store)
    used |= _used_by_files_here(store, garbage)
    running = {step.key for step in store.stored() if is_running(store, step)}
    # Cluster jobs outlive their launcher, and may belong to a study that was edited since.
    idle, submitted = [], {job.launch for job in cluster_jobs(store)}
    if trunks and not (running or submitted):
        used -= set(map(_trunk_mark, trunks_folder(store).glob("*/")))
    for launch in launches(store):
        needed = _used_by_launch(store, launch) if running or submitted else set()
        if launch.id in submitted and not needed:
            garbage.doubts.append(f"{launch.relative} has cluster jobs, and can't be read.")
        elif needed & running or launch.id in submitted:
            used |= needed
        elif needed or not running:
            idle.append(launch)
    garbage.doubts += _shared_stages(store)
    if strays := running - used:
        garbage.doubts.append(f"the running step {min(strays)} is of no known study. Wait for it.")
    if garbage.doubts:
        return garbage
    used = with_linked_trials(store, used)
    # Only what bears a name that makelm gave is removed: the workdir is often the user's folder.
    for step in store.stored():
        if step.key not in used and re.fullmatch(KEY, step.key):
            _add(garbage, store.folder(step), _describe(store, step), step)
    for path in sorted(trunks_folder(store).glob("*/")):
        if _trunk_mark(path) in used:
            garbage.trunk_bytes += size_of(path)
        elif re.fullmatch(KEY, path.name):
            _add(garbage, path, "a trunk: checkpoints to go on from")
    for path in sorted((store.workdir / "retired").glob("*")):
        if _is_replaced(store, path.name, used):
            _add(garbage, path, "set aside by --redo, verify or a correction")
    newest = launches(store)[-1:]
    for launch in idle:
        if launch not in newest:
            _add(garbage, launch.folder, "an earlier launch's plan and job logs")
    return garbage


def remove_garbage(store: Store, garbage: Garbage) -> None:
    """The caller holds the workdir's lock, and has held it since before `find_garbage`."""
    if garbage.doubts:
        return
    for record in garbage.forgotten:
        record.path.unlink()
    for item in garbage.unused:
        if item.step is None:
            remove(item.path)
            continue
        with locked(store.lock_path(item.step), when_busy=_refuse, frees_space=True):
            # The manifest goes first, so that after a kill no torso passes for a finished step.
            if not item.path.is_symlink():
                (item.path / MANIFEST).unlink(missing_ok=True)
            remove(item.path)
    remove_dead_links(store)
    remove_dead_leases(store.root / "locks")


def _refuse() -> None:
    raise UserError("a job has just started in this workdir. Run this again.")


def _sort_studies(store: Store, forget: Collection[Path]) -> Garbage:
    records = study_records(store)
    known = {record.config.resolve() for record in records}
    for config in forget:
        if config.resolve() not in known:
            hint = suggest(config, [record.config for record in records])
            raise UserError(f"{config} is no study of this workdir. {hint}")
    forgotten = [r for r in records if r.config.resolve() in map(Path.resolve, forget)]
    garbage = Garbage([record for record in records if record not in forgotten], forgotten)
    if not records:
        garbage.doubts.append("no study is recorded here. Run yours first.")
    return garbage


def _used_by_studies(store: Store, garbage: Garbage) -> set[str]:
    """What each study used when it last ran, and what its file asks for now."""
    used = set()
    for record in garbage.kept:
        used |= {step.key for step in record.steps} | _trunks_of(store, record.steps)
        try:
            used |= used_by_steps(store, every_step(record.config, store.workdir).values())
        except UserError as error:
            garbage.doubts.append(
                f"what {record.config} needs can't be told. {error}\n  Fix it; or, if it has "
                f"moved, run it from its new place, then add: --forget {record.config}"
            )
    return used


def _trunks_of(store: Store, steps: Iterable[Stored]) -> set[str]:
    """The marks of the trunks of those that are finished."""
    trainings = (step for step in steps if step.stage in ("pretrain", "finetune"))
    builds = filter(None, (read_build(store.folder(step)) for step in trainings))
    folders = (one for build in builds for one in trunk_folders(store, step_of(build.manifest)))
    return set(map(_trunk_mark, folders))


def _used_by_files_here(store: Store, garbage: Garbage) -> set[str]:
    """A study file that lies in the workdir counts even if it never ran under that name."""
    recorded = {record.config.resolve() for record in (*garbage.kept, *garbage.forgotten)}
    used: set[str] = set()
    for path in sorted((*store.workdir.glob("*.yaml"), *store.workdir.glob("*.yml"))):
        if path.resolve() not in recorded:
            with suppress(UserError):  # Some other YAML.
                used |= used_by_steps(store, every_step(path, store.workdir).values())
                garbage.also_kept.append(path)
    return used


def _shared_stages(store: Store) -> list[str]:
    """A stage's folder that links into another workdir also holds that one's steps."""
    homes = {(store.root / stage).resolve().parent for stage in STAGES} - {store.root.resolve()}
    return [
        f"the store links into {home}, which has studies of its own. Clean up there."
        for home in sorted(homes)
        if (home / "studies").is_dir() and (home / "locks").is_dir()
    ]


def _used_by_launch(store: Store, launch: Launch) -> set[str]:
    return used_by_steps(store, (step for job in jobs_of(launch) for step in job.steps))


def _is_replaced(store: Store, name: str, used: set[str]) -> bool:
    """Until a step that is still wanted has been rebuilt, its retired folder is the only copy."""
    match = RETIRED_NAME.fullmatch(name)
    if match is None or name in used:
        return False
    stage, key = match.groups()
    return key not in used or (store.root / stage / key / MANIFEST).exists()


def _describe(store: Store, step: Stored) -> str:
    try:
        manifest = store.manifest(step)
    except UserError:
        return "with a manifest that can't be read"
    return f"{manifest.name}, from {manifest.started[:10]}" if manifest else "unfinished"


def _add(garbage: Garbage, path: Path, description: str, step: Stored | None = None) -> None:
    garbage.unused.append(Unused(path, description, garbage.sizes.freed_by(path), step))
