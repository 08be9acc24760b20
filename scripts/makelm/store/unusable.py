"""Finds stored steps that can't be used as they are: damaged, marked, or known to be wrong.

They lie in the step's scratch folder, and so last until the step is done.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from makelm.errors import UserError
from makelm.files import write_text
from makelm.locks import locked
from makelm.planning.graph import Graph
from makelm.planning.steps import Step, Stored
from makelm.planning.sweep import SELECT
from makelm.store import unusable as marks
from makelm.store.corrections import missed_correction
from makelm.store.manifest import Manifest, read_manifest
from makelm.store.store import MANIFEST, SCRATCH, Store

REDO = "redo.txt"
"""The step must really run, and what it had stored is not to be reused."""
WRONG = "wrong.txt"
"""What the step had stored was retired for a correction, so what was made from that is in doubt."""
WAITING = "waiting.txt"
"""Of a retired step: nothing is wrong with it, unless a corrected input comes out different."""
DAMAGED = "damaged.txt"
_WRONG, _PERHAPS_WRONG = "wrong: ", "perhaps wrong: "


def write_mark(folder: Path, mark: str, reason: str) -> None:
    write_text(folder / SCRATCH / mark, reason)


def read_mark(folder: Path, mark: str) -> str | None:
    try:
        return (folder / SCRATCH / mark).read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError):
        return None


def clear_mark(folder: Path, mark: str) -> None:
    (folder / SCRATCH / mark).unlink(missing_ok=True)


def find_damage(store: Store, step: Stored, manifest: Manifest, *, thorough: bool) -> str | None:
    """By size, or with `thorough` by checksum. A selection's links count too."""
    try:
        if manifest.kind == SELECT.name:
            for name, key in manifest.result.get("chosen", {}).items():
                if _trial_at(store.folder(step) / name) != key:
                    return f"its link {name} is lost"
        return store.damage(step, manifest, thorough=thorough)
    except OSError as error:
        raise unreadable(error, store, step) from None


def _trial_at(link: Path) -> str | None:
    """The key that it leads to. `cp -rL` leaves a copy of the trial in place of the link."""
    if link.is_symlink():
        return link.readlink().name
    copied = read_manifest(link / MANIFEST) if link.is_dir() else None
    return copied.key if copied else None


def unreadable(error: OSError, store: Store, step: Stored) -> UserError:
    """A missing permission or mount says nothing about the files themselves."""
    place = error.filename or store.folder(step)
    return UserError(f"{place} can't be read: {error.strerror}. Fix that, and try again.")


def put_aside(store: Store, step: Stored, damage: str) -> None:
    """Its dependants stay. They go stale only if the rebuilt step turns out different."""
    with locked(store.lock_path(step)):
        clear_mark(store.folder(step), WAITING)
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


@dataclass(frozen=True)
class Doubt:
    reason: str
    certain: bool
    origin: Step
    """The step that the correction affects. That is the doubted one, or lies upstream of it."""

    def __str__(self) -> str:
        return (_WRONG if self.certain else _PERHAPS_WRONG) + self.reason

    def of(self, step: Step) -> str:
        if step.key == self.origin.key:
            return str(self)
        origin = f"{self.origin.kind.stage} '{self.origin.name}'"
        return f"rests on {origin}, which {'was' if self.certain else 'may be'} wrong"


def find_doubts(graph: Graph, store: Store, manifests: dict[str, Manifest]) -> dict[str, Doubt]:
    """By key. It has steps that aren't stored too, since a doubt passes through them."""
    doubts: dict[str, Doubt] = {}
    for key, step in graph.steps.items():
        found = [doubts[parent.key] for parent in step.parents if parent.key in doubts]
        if key in manifests:
            if missed := missed_correction(step, manifests[key], store):
                found.insert(0, Doubt(missed.reason, missed.certain, step))
        elif noted := marks.read_mark(store.folder(step.output()), marks.WRONG):
            reason = noted.partition(": ")[2]
            found.insert(0, Doubt(reason, noted.startswith(_WRONG), step))
        if found:
            doubts[key] = max(found, key=lambda doubt: doubt.certain)
    return doubts


def unresolved(doubts: dict[str, Doubt], store: Store) -> dict[str, Doubt]:
    """Those whose origin has not been redone since they were found."""
    redone = {
        key
        for key, origin in {doubt.origin.key: doubt.origin for doubt in doubts.values()}.items()
        if (made := store.manifest(origin.output())) and not missed_correction(origin, made, store)
    }
    return {key: doubt for key, doubt in doubts.items() if doubt.origin.key not in redone}
