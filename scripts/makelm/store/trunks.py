"""Checkpoints that outlive their step, so that another step can go on from them.

`store/trunks/NAME/INPUTS/UPDATES-FILES/` has hard links to what a step's scratch folder held after
so many updates. They only save time: a step that finds none trains from the start, to the same end.
"""

import logging
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from makelm.files import atomic, read_json, refresh, sync, write_json
from makelm.planning.content import checksum
from makelm.planning.decisions import possible_forms
from makelm.planning.step_types import step_type_named
from makelm.planning.steps import Input, Local, Step, Stored, digest_of
from makelm.planning.trunks import rungs_trunk_of, trunk_of
from makelm.store.manifest import Manifest
from makelm.store.store import Store, remove

log = logging.getLogger(__name__)

_CHECKSUMS = "checksums.json"
_POINTS = "[0-9]*-*/"


def trunks_folder(store: Store) -> Path:
    return store.root / "trunks"


def trunk_folders(store: Store, step: Step) -> list[Path]:
    """All that the step may go on from."""
    names = (find(form) for form in possible_forms(step) for find in (trunk_of, rungs_trunk_of))
    return [trunks_folder(store) / name for name in names if name]


def step_of(manifest: Manifest) -> Step:
    """Enough of a finished step to name its trunks."""
    inputs: dict[str, Input] = {
        role: Stored(had["stage"], had["key"], had.get("subpath", ""))
        if "key" in had
        else Local(had["path"], (), (), had["digest"], 0)
        for role, had in manifest.inputs.items()
    }
    kind, settings = step_type_named(manifest.kind), manifest.settings
    return Step(kind, manifest.key, manifest.name, "", settings, manifest.keyed_settings, inputs)


def trunks_on(
    store: Store, step: Step, read: Mapping[str, str], corrections: list[str]
) -> list[Path | None]:
    """The step's trunk and that of its rungs. Like a scratch folder, each holds work on inputs with
    these very digests, by code this correct."""
    version, names = digest_of([read, corrections]), (trunk_of(step), rungs_trunk_of(step))
    return [trunks_folder(store) / name / version if name else None for name in names]


def stored_updates(store: Store, name: str) -> set[int]:
    """Where the trunk has checkpoints."""
    return set(map(updates_at, (trunks_folder(store) / name).glob(f"*/{_POINTS}")))


def updates_at(point: Path) -> int:
    return int(point.name.partition("-")[0])


def points_of(trunk: Path, limit: float) -> list[Path]:
    refresh(trunk)
    return [point for point in trunk.glob(_POINTS) if updates_at(point) <= limit]


def add_point(trunk: Path, updates: int, checkpoint: Path, key: str) -> None:
    """Keep `checkpoint` with what lies beside it, such as snapshots. `key` is the step's."""
    scratch = checkpoint.parent
    names = [*sorted(_companions(scratch)), checkpoint.name]
    point, unfinished = trunk / f"{updates:09d}-{digest_of(names)[:8]}", trunk / f".{key}.tmp"
    remove(unfinished)
    if point.exists():
        return
    for name in names:
        _link(scratch / name, unfinished / name)
    write_json(unfinished / _CHECKSUMS, {name: checksum(unfinished / name) for name in names})
    _publish(unfinished, point)


def copy_points(source: Path, trunk: Path, key: str, *, with_snapshots: bool) -> None:
    """Give `trunk` the checkpoints of one that has the same updates under another name."""
    unfinished = trunk / f".{key}.tmp"
    for point in points_of(source, math.inf):
        if (trunk / point.name).exists() or (any(point.glob("*/")) and not with_snapshots):
            continue
        remove(unfinished)
        for path in filter(Path.is_file, point.rglob("*")):
            _link(path, unfinished / path.relative_to(point))
        _publish(unfinished, trunk / point.name)


def _publish(unfinished: Path, point: Path) -> None:
    sync(unfinished)
    try:
        unfinished.rename(point)
    except OSError:
        remove(unfinished)
        if not point.exists():  # Or else another run was quicker.
            raise


def take_point(point: Path, scratch: Path, needed: Mapping[int, str]) -> bool:
    """Put its files into `scratch`, if it is sound and has what is `needed` by each update."""
    try:
        checksums = read_json(point / _CHECKSUMS)
        due = {name for updates, name in needed.items() if updates <= updates_at(point)}
        if due - {Path(name).parts[0] for name in checksums}:
            return False
        if changed := [name for name in checksums if checksum(point / name) != checksums[name]]:
            raise ValueError(f"{changed[0]} has changed")
        for name in checksums:  # The checkpoint comes last, so it is never there without the rest.
            _link(point / name, scratch / name)
    except (FileNotFoundError, ValueError) as error:
        log.warning("Warning: %s is damaged (%s), so it is passed over.", point, error)
        with suppress(OSError):
            remove(point)
        return False
    return True


def _companions(scratch: Path) -> Iterator[str]:
    for path in filter(Path.is_file, scratch.rglob("*")):
        if not path.name.startswith((".", "checkpoint-")):
            yield str(path.relative_to(scratch))


def _link(source: Path, target: Path) -> None:
    """Safe because files in a scratch folder are replaced, never written into."""
    with atomic(target) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)
