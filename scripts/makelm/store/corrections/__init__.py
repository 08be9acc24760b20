"""Finds stored results that an earlier release got wrong.

A correction changes no key, so sound results stay. Each module here lists its own in `CORRECTIONS`,
as does a benchmark's or objective's `corrections.py`. A manifest names the corrections that its
code had, and is held against all the others.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from makelm.planning.specs import BenchmarkSpec, ObjectiveSpec
from makelm.planning.steps import Step
from makelm.registry import built_in_names
from makelm.store.manifest import Manifest
from makelm.store.store import Store


@dataclass(frozen=True)
class Correction:
    name: str
    """Manifests record it, so it never changes."""
    kinds: tuple[str, ...]
    reason: str
    """What was wrong, for `makelm plan`."""
    affects: Callable[[Step, Manifest, Store], bool] = lambda *_: True
    """Runs at planning, so it must be quick and import nothing heavy. It is also asked of a twin
    before that is reused, and of saved work before that is continued: there, looking at the result
    or the outputs puts the question off until the step is done."""
    certain: bool = True
    """If not, only running the step again tells whether its result was wrong."""


@functools.cache
def corrections_of(kind: str) -> tuple[Correction, ...]:
    names = sorted(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    for package in (BenchmarkSpec.package, ObjectiveSpec.package):
        names += (f"{package}.{one}.corrections" for one in built_in_names(package, "corrections"))
    modules = map(importlib.import_module, names)
    return tuple(one for module in modules for one in module.CORRECTIONS if kind in one.kinds)


def missed_correction(step: Step, manifest: Manifest, store: Store) -> Correction | None:
    missed = (one for one in corrections_of(manifest.kind) if one.name not in manifest.corrections)
    certain_first = sorted(missed, key=lambda one: not one.certain)
    return next((one for one in certain_first if one.affects(step, manifest, store)), None)
