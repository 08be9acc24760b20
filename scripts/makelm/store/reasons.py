"""Says why a step is not in the store, by comparing it with the nearest one that is."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from makelm.errors import UserError
from makelm.planning.graph import Graph
from makelm.planning.steps import Local, Step
from makelm.planning.sweep import SELECT
from makelm.spelling import spelled
from makelm.store.manifest import Manifest
from makelm.store.store import Store

# Bounds the comparisons for each step, so that explaining a large study stays linear.
_MAX_CANDIDATES = 64
_MAX_DIFFERENCES = 3

Facts = dict[str, Any]


class Explainer:
    def __init__(self, graph: Graph, store: Store, current: dict[str, Manifest]) -> None:
        self._graph, self._store, self._current = graph, store, current
        self._stored: dict[str, list[tuple[Manifest, Facts]]] | None = None
        self._named: dict[tuple[str, str], list[tuple[Manifest, Facts]]] = defaultdict(list)

    def why_new(self, step: Step) -> str:
        facts = _flatten(step.keyed_settings) | {
            f"input {role}": source.digest if isinstance(source, Local) else source.key
            for role, source in step.inputs.items()
        }
        candidates = self._candidates(step)
        if not candidates:
            return "new"
        manifest, old = min(candidates, key=lambda pair: len(_differing(pair[1], facts)))
        if manifest.kind_version != step.kind.version:
            return f"this makelm computes it differently (version {step.kind.version})"
        if step.kind == SELECT:
            return "its candidates changed, so what starts from the selected model runs again"
        changes = [self._describe(step, n, old, facts) for n in sorted(_differing(old, facts))]
        is_successor = manifest.name == step.name and manifest.key not in self._current
        if not changes or (len(changes) > _MAX_DIFFERENCES and not is_successor):
            return "new"
        return ("" if is_successor else "new; differs from a stored step in ") + "; ".join(changes)

    def _describe(self, step: Step, name: str, old: Facts, new: Facts) -> str:
        if not name.startswith("input "):
            return f"{name}: {_show(old.get(name))} -> {_show(new.get(name))}"
        source = step.inputs.get(name.removeprefix("input "))
        if source is None:
            return f"{name} is gone"
        if isinstance(source, Local):
            return f"the content of {source.root}"
        parent = self._graph.steps[source.key]
        what = "selection" if parent.kind == SELECT else parent.kind.stage
        return f"its input from {what} '{parent.name}'"

    def _candidates(self, step: Step) -> list[tuple[Manifest, Facts]]:
        if self._stored is None:
            self._stored = self._read_store()
        named = self._named.get((step.kind.name, step.name))
        return named or self._stored.get(step.kind.name, [])

    def _read_store(self) -> dict[str, list[tuple[Manifest, Facts]]]:
        by_kind: dict[str, list[tuple[Manifest, Facts]]] = defaultdict(list)
        for manifest in finished_steps(self._store, self._current):
            if manifest.stage != "report":
                facts = _flatten(manifest.keyed_settings) | {
                    f"input {role}": source.get("key", source["digest"])
                    for role, source in manifest.inputs.items()
                }
                by_kind[manifest.kind].append((manifest, facts))
                self._named[manifest.kind, manifest.name].append((manifest, facts))
        for pairs in self._named.values():
            pairs.sort(key=lambda pair: pair[0].started, reverse=True)
        return {
            kind: heapq.nlargest(_MAX_CANDIDATES, pairs, key=lambda pair: pair[0].started)
            for kind, pairs in by_kind.items()
        }


def finished_steps(store: Store, known: dict[str, Manifest]) -> Iterator[Manifest]:
    """Of every study. Another one's damaged manifest must not keep this one from being planned."""
    for stored in store.stored():
        with suppress(UserError, OSError):
            if manifest := known.get(stored.key) or store.manifest(stored):
                yield manifest


def _flatten(settings: dict[str, Any], prefix: str = "") -> Facts:
    facts: Facts = {}
    for name, value in settings.items():
        nested = isinstance(value, dict)
        facts |= _flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return facts


def _differing(old: Facts, new: Facts) -> list[str]:
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]


def _show(value: Any) -> str:
    return "unset" if value is None else spelled(value).removesuffix(".0")
