"""Checks every finished step in a workdir against its manifest's checksums."""

from collections.abc import Iterator
from dataclasses import dataclass

from makelm.errors import UserError
from makelm.files import read_json
from makelm.store.damage import find_damage
from makelm.store.manifest import FORMAT_VERSION
from makelm.store.store import MANIFEST, Store
from makelm.study.steps import Stored


@dataclass(frozen=True)
class Finding:
    step: Stored
    name: str
    size_bytes: int
    damage: str | None


def check_steps(store: Store) -> Iterator[Finding]:
    for step in store.stored():
        try:
            finding = _check(store, step)
        except OSError as error:
            # A missing permission or mount says nothing about the files themselves.
            place = error.filename or store.folder(step)
            raise UserError(f"{place} can't be read: {error.strerror}. Mend that.") from None
        if finding:
            yield finding


def _check(store: Store, step: Stored) -> Finding | None:
    try:
        manifest = store.manifest(step)
    except UserError:
        if _is_newer(store, step):
            raise
        return Finding(step, "", 0, f"{MANIFEST} can't be read")
    if manifest is None:
        return None
    size_bytes = sum(output["bytes"] for output in manifest.outputs.values())
    return Finding(step, manifest.name, size_bytes, find_damage(store, step, manifest))


def _is_newer(store: Store, step: Stored) -> bool:
    try:
        return bool(read_json(store.folder(step) / MANIFEST)["format"] > FORMAT_VERSION)
    except (ValueError, KeyError, TypeError):
        return False
