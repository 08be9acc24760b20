"""Finds what nothing in a workdir uses any more. Where that is in doubt, it stays."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from makelm.errors import UserError, suggest
from makelm.files import locked
from makelm.launch.launch import Launch
from makelm.store.store import MANIFEST, Store, remove
from makelm.study.builder import every_step
from makelm.study.steps import STAGES, Stored
from makelm.workdir.activity import (
    StudyRecord,
    cluster_jobs,
    is_running,
    jobs_of,
    launches,
    study_records,
)
from makelm.workdir.usage import size_of, used_by_results, used_by_steps, with_linked_trials

# Only what bears a name that makelm gave is removed: the workdir is often the user's own folder.
_KEY = "[0-9a-f]{20}"
_RETIRED = re.compile(rf"\d{{8}}-\d{{6}}-({'|'.join(STAGES)})-({_KEY})-[0-9a-f]{{4}}")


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


def find_garbage(store: Store, forget: Collection[Path] = ()) -> Garbage:
    garbage = _sort_studies(store, forget)
    used = _used_by_studies(store, garbage) | used_by_results(store)
    used |= _used_by_files_here(store, garbage)
    running = {step.key for step in store.stored() if is_running(store, step)}
    # Cluster jobs outlive their launcher, and may belong to a study that was edited since.
    idle, submitted = [], {job.launch for job in cluster_jobs(store)}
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
    for step in store.stored():
        if step.key not in used and re.fullmatch(_KEY, step.key):
            _add(garbage, store.folder(step), _describe(store, step), step)
    for path in sorted((store.workdir / "retired").glob("*")):
        if _is_replaced(store, path.name, used):
            _add(garbage, path, "set aside by --redo or verify")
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
        with locked(store.lock_path(item.step), when_busy=_refuse):
            # The manifest goes first, so that after a kill no torso passes for a finished step.
            if not item.path.is_symlink():
                (item.path / MANIFEST).unlink(missing_ok=True)
            remove(item.path)


def _refuse() -> None:
    raise UserError("a job has just started in this workdir. Run this again.")


def _sort_studies(store: Store, forget: Collection[Path]) -> Garbage:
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
    return garbage


def _used_by_studies(store: Store, garbage: Garbage) -> set[str]:
    """What each study used when it last ran, and what its file asks for now."""
    used = set()
    for record in garbage.kept:
        used |= {step.key for step in record.steps}
        try:
            used |= used_by_steps(store, every_step(record.config, store.workdir).values())
        except UserError as error:
            garbage.doubts.append(
                f"what {record.config} needs can't be told. {error}\n  Mend it; or, if it has "
                f"moved, run it from its new place, then add: --forget {record.config}"
            )
    return used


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
    match = _RETIRED.fullmatch(name)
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
    garbage.unused.append(Unused(path, description, size_of(path), step))
