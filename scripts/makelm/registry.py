"""Finds what a study names: a built-in by its folder, and a user's own by `file.py:Name`.

A built-in is a folder whose `spec.py` has a `SPEC`. Nothing else lists it.
"""

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import ClassVar, Self


class Spec:
    """Declares a benchmark, an objective or an architecture. It imports nothing heavy."""

    package: ClassVar[str]
    """Where the built-ins' folders are."""

    @classmethod
    def built_in(cls, name: object) -> Self | None:
        """Imports only that one."""
        if name not in built_in_names(cls.package):
            return None
        spec: Self = importlib.import_module(f"{cls.package}.{name}.spec").SPEC
        return spec

    @classmethod
    def all_built_in(cls) -> dict[str, Self]:
        return {name: spec for name in built_in_names(cls.package) if (spec := cls.built_in(name))}


@functools.cache
def built_in_names(package: str, module: str = "spec") -> tuple[str, ...]:
    """Of the package's folders that have such a module."""
    folders = importlib.import_module(package).__path__
    return tuple(
        sorted(
            found.name
            for found in pkgutil.iter_modules(folders)
            if any(Path(folder, found.name, f"{module}.py").is_file() for folder in folders)
        )
    )


def plugin_reference(written: object) -> tuple[str, str] | None:
    """The file and the name in `file.py:Name`."""
    file, _, name = str(written).rpartition(":")
    return (file, name) if file.endswith(".py") and name.isidentifier() else None
