"""Finds the objective or benchmark that an entry names, among the modules of `entries`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from makelm.errors import suggest
from makelm.study import entries
from makelm.study.fan_out import Entry
from makelm.study.runs import Model
from makelm.study.settings import Settings

if TYPE_CHECKING:
    from makelm.study.builder import Builder

SELECTORS = {"pretrain": "objective", "finetune": "benchmark", "evaluate": "benchmark"}


@dataclass(frozen=True)
class Family:
    """An objective or benchmark in one section. `entries/<name>.py` lists its own in `FAMILIES`."""

    section: str
    settings: type[Settings]
    plan: Callable[["Builder", Entry], list[Model]]
    """Adds the entry's steps, runs and table to the builder, and returns the models it makes."""


def _module_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(entries.__path__))


def _load(name: str, section: str) -> Family | None:
    families: list[Family] = importlib.import_module(f"{entries.__name__}.{name}").FAMILIES
    return next((family for family in families if family.section == section), None)


def families_of(section: str) -> dict[str, Family]:
    return {name: family for name in _module_names() if (family := _load(name, section))}


def find_family(entry: Entry) -> Family:
    selector = SELECTORS[entry.section]
    name = entry.raw.get(selector)
    if name in _module_names() and (family := _load(name, entry.section)):
        return family
    known = families_of(entry.section)
    if name is not None:
        message = f"'{name}' is no {selector} of this section. {suggest(name, known)}"
        raise entry.document.error((*entry.address, selector), message)
    for key in [key for key in entry.raw if key != selector]:
        if (cure := suggest(key, [selector])).startswith("Did you mean"):
            raise entry.document.error((*entry.address, key), f"unknown key '{key}'. {cure}")
    raise entry.document.error(entry.address, f"add '{selector}', one of: {', '.join(known)}.")
