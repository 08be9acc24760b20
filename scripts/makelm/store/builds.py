"""Finds one build of a step, whether it is still in the store or has been retired."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.planning.steps import STAGES
from makelm.store.manifest import Manifest, read_manifest
from makelm.store.store import MANIFEST, Store

KEY = "[0-9a-f]{20}"
RETIRED_NAME = re.compile(rf"\d{{8}}-\d{{6}}-({'|'.join(STAGES)})-({KEY})-[0-9a-f]{{4}}")


@dataclass(frozen=True)
class Build:
    folder: Path
    manifest: Manifest


def read_build(folder: Path) -> Build | None:
    """One that can't be read is of no use, and must not keep other steps from running."""
    with suppress(UserError, OSError):
        if manifest := read_manifest(folder / MANIFEST):
            return Build(folder, manifest)
    return None


class Builds:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._found: dict[tuple[str, str], Build] = {}

    @cached_property
    def _retired(self) -> dict[tuple[str, str], list[Path]]:
        folders = defaultdict(list)
        for folder in sorted((self.store.workdir / "retired").glob("*/"), reverse=True):
            if match := RETIRED_NAME.fullmatch(folder.name):
                folders[match[1], match[2]].append(folder)
        return dict(folders)

    def of_input(self, recorded: dict[str, Any]) -> Build | None:
        """The build that a manifest names as an input: by its `stage`, `key` and `digest`."""
        stage, key, digest = recorded["stage"], recorded["key"], recorded["digest"]
        if (key, digest) not in self._found:
            folders = (self.store.root / stage / key, *self._retired.get((stage, key), ()))
            builds = filter(None, map(read_build, folders))
            build = next((one for one in builds if one.manifest.digest == digest), None)
            if build is None:
                return None
            self._found[key, digest] = build
        return self._found[key, digest]

    def of_stage(self, stage: str, known: dict[str, Manifest]) -> Iterator[Build]:
        """`known` has manifests in the store that need not be read again."""
        for folder in (self.store.root / stage).glob("*/"):
            manifest = known.get(folder.name)
            if build := Build(folder, manifest) if manifest else read_build(folder):
                yield build
        for (own_stage, _), folders in self._retired.items():
            yield from filter(None, map(read_build, folders if own_stage == stage else ()))
