"""Checks every finished step in a workdir against its manifest's checksums."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from makelm.errors import UserError
from makelm.files import read_json
from makelm.planning.steps import Stored
from makelm.store.manifest import FORMAT_VERSION, output_digest
from makelm.store.store import MANIFEST, Store
from makelm.store.unusable import find_damage, put_aside, unreadable


@dataclass(frozen=True)
class Finding:
    step: Stored
    name: str
    size_bytes: int
    damage: str | None


def check_steps(store: Store) -> Iterator[Finding]:
    for step in store.stored():
        if finding := _check(store, step):
            yield finding


def set_damaged_aside(store: Store, steps: Iterable[Stored]) -> None:
    """The caller holds the workdir's lock. A run may have rebuilt a step before it was taken."""
    for step in steps:
        if (finding := _check(store, step)) and finding.damage:
            put_aside(store, step, finding.damage)


def _check(store: Store, step: Stored) -> Finding | None:
    try:
        manifest = store.manifest(step)
    except OSError as error:
        raise unreadable(error, store, step) from None
    except UserError:
        if _is_newer(store, step):
            raise
        return Finding(step, "", 0, f"{MANIFEST} can't be read")
    if manifest is None:
        return None
    size_bytes = sum(output["bytes"] for output in manifest.outputs.values())
    damage = find_damage(store, step, manifest, thorough=True)
    if not damage and output_digest(manifest.outputs, manifest.result) != manifest.digest:
        damage = f"the result in {MANIFEST} has changed"
    return Finding(step, manifest.name, size_bytes, damage)


def _is_newer(store: Store, step: Stored) -> bool:
    try:
        return bool(read_json(store.folder(step) / MANIFEST)["format"] > FORMAT_VERSION)
    except (ValueError, KeyError, TypeError):
        return False
