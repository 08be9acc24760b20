"""Finds finished steps whose files have changed, and sets them aside to be rebuilt."""

from collections.abc import Collection

from makelm.errors import UserError
from makelm.files import locked, write_text
from makelm.store.manifest import Manifest
from makelm.store.store import Store
from makelm.study.builder import Graph
from makelm.study.steps import Stored
from makelm.study.sweep import SELECT

DAMAGED = "damaged.txt"


def find_damage(store: Store, step: Stored, manifest: Manifest, *, thorough: bool) -> str | None:
    """By size, or with `thorough` by checksum. A selection's links count too."""
    try:
        if manifest.kind == SELECT.name:
            for name, key in manifest.result.get("chosen", {}).items():
                link = store.folder(step) / name
                if not link.is_symlink() or link.readlink().name != key:
                    return f"its link {name} is lost"
        return store.damage(step, manifest, thorough=thorough)
    except OSError as error:
        raise unreadable(error, store, step) from None


def unreadable(error: OSError, store: Store, step: Stored) -> UserError:
    """A missing permission or mount says nothing about the files themselves."""
    place = error.filename or store.folder(step)
    return UserError(f"{place} can't be read: {error.strerror}. Mend that, and try again.")


def put_aside(store: Store, step: Stored, damage: str) -> None:
    """Its dependants stay. They go stale only if the rebuilt step turns out different."""
    with locked(store.lock_path(step)):
        store.retire(step)
        write_text(store.folder(step) / DAMAGED, damage)


def recorded_damage(store: Store, step: Stored) -> str | None:
    path = store.folder(step) / DAMAGED
    return path.read_text(encoding="utf-8") if path.exists() else None


def set_aside(graph: Graph, store: Store, finished: Collection[str]) -> list[str]:
    """The keys of the enabled steps that wait to be rebuilt."""
    return [
        key
        for key, step in graph.steps.items()
        if key not in finished
        and key not in graph.disabled
        and step is not graph.report
        and recorded_damage(store, step.output())
    ]
