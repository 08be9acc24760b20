"""Finds a step's twins: finished steps with the same resolved settings and input contents.

A launch lists the candidates under `cache/twins/`, so that no job has to read the whole store.
The lists only say where to look: each candidate is judged by its manifest.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice, product
from pathlib import Path
from typing import Any

from makelm.planning.decisions import DECIDING_ROLES, PRUNED, possible_forms
from makelm.planning.model_files import was_always_hashed
from makelm.planning.step_types import step_type_named
from makelm.planning.steps import Input, Local, Step, Stored, digest_of, key_of
from makelm.store import unusable as marks
from makelm.store.builds import Build, Builds, read_build
from makelm.store.contents import files_read, local_content, possible_subpaths, stored_content
from makelm.store.corrections import missed_correction
from makelm.store.manifest import Manifest
from makelm.store.reuse import Inputs, likeness, same_settings
from makelm.store.store import Store, remove

_MAX_KEYS_TRIED = 1000


def may_have_twin(step: Step) -> bool:
    """A download has no contents to go by, and the other two name their inputs' keys."""
    return step.kind.stage not in ("download", "report") and step.kind.name != "select"


def likeness_of(step: Step | Manifest) -> str:
    return likeness(*_kind(step), step.keyed_settings, step.inputs)


def _kind(step: Step | Manifest) -> tuple[str, int]:
    if isinstance(step, Manifest):
        return step.kind, step.kind_version
    return step.kind.name, step.kind.version


def place_of(store: Store, source: Input | None) -> Path | None:
    return store.locate(source) if source else None


class _StoreWith(Store):
    """The store as it would be with `folder` in the place of one step."""

    def __init__(self, store: Store, key: str, folder: Path) -> None:
        super().__init__(store.workdir)
        self._key, self._folder = key, folder

    def folder(self, step: Stored) -> Path:
        return self._folder if step.key == self._key else super().folder(step)


class Twins:
    def __init__(self, store: Store) -> None:
        self.store, self.builds = store, Builds(store)
        self._lists = store.workdir / "cache" / "twins"
        self._read: dict[str, Build | None] = {}

    def alike(self, steps: Collection[Step], known: dict[str, Manifest]) -> dict[str, list[Build]]:
        """By likeness, the builds that are like one of `steps`, newest first."""
        wanted = {likeness_of(form) for step in steps for form in possible_forms(step)}
        found = defaultdict(list)
        kinds = {step.kind.name for step in steps}
        for stage in {step.kind.stage for step in steps}:
            for build in self.builds.of_stage(stage, known):
                if build.manifest.kind in kinds and (own := likeness_of(build.manifest)) in wanted:
                    found[own].append(build)
        return {name: _newest_first(builds) for name, builds in found.items()}

    def list_candidates(self, steps: Collection[Step], known: dict[str, Manifest]) -> None:
        """For the jobs of a launch that is about to run `steps`."""
        remove(self._lists)
        keys = {step.key for step in steps}
        reusable = [step for step in steps if step.kind.stage not in ("download", "report")]
        for builds in self.alike(reusable, known).values():
            for build in builds:
                self.add(build)
                if build.manifest.key in keys:
                    self._note(build.manifest.key, build)

    def add(self, build: Build) -> None:
        self._note(_signature(build.manifest, build.manifest.inputs), build)

    def waiting(self, step: Step) -> list[Build]:
        """The step's own builds that were retired until a correction upstream is made."""
        builds = (one for one in self._listed(step.key) if one.folder.parent.name == "retired")
        return [
            build
            for build in builds
            if marks.read_mark(build.folder, marks.WAITING) and self.is_sound(step, build)
        ]

    def of(self, step: Step, inputs: Inputs) -> Iterator[Build]:
        """Newest first. Their files are not checked."""
        if not may_have_twin(step) or marks.read_mark(self.store.folder(step.output()), marks.REDO):
            return
        alike, start = likeness_of(step), place_of(self.store, step.inputs.get("model"))
        for build in self._listed(alike, _signature(step, inputs)):
            if (
                likeness_of(build.manifest) == alike
                and build.manifest.status != PRUNED
                and self._had_same_inputs(step, inputs, build.manifest)
                and same_settings(step, build.manifest, start)
                and self.is_sound(step, build)
                # A correction may go by the steps upstream, and the twin's own may be gone.
                and self.is_sound(step, Build(build.folder, replace(build.manifest, inputs=inputs)))
            ):
                yield build

    def is_sound(self, step: Step, build: Build) -> bool:
        if marks.read_mark(build.folder, marks.REDO):
            return False
        store = _StoreWith(self.store, step.key, build.folder)
        return missed_correction(step, build.manifest, store) is None

    def record(self, step: Step, role: str, parent: Manifest | None) -> dict[str, Any]:
        """One input as the step's manifest records it. `parent` is that of a stored input."""
        source, stage = step.inputs[role], step.kind.stage
        if isinstance(source, Local):
            files = dict(zip(source.files, source.checksums, strict=True))
            recorded = {"path": source.root, "files": files, "digest": source.digest}
            return recorded | {"content": local_content(stage, role, source)}
        assert parent
        recorded = {"stage": source.stage, "key": source.key, "digest": parent.digest}
        if not may_have_twin(step):
            return recorded
        recorded["subpath"] = source.subpath
        build = Build(self.store.folder(source), parent)
        content = stored_content(stage, role, build, source.subpath, self.builds)
        return recorded | {"content": content or digest_of([parent.digest, source.subpath])}

    def identities(self, step: Step, role: str, now: dict[str, Any], twin: Manifest) -> list[str]:
        """The ways in which the twin's key may have named an input with the content `now`.

        Release 0.1.0 recorded neither an input's content, nor which part of a step it was.
        """
        source, had = step.inputs[role], twin.inputs.get(role, {})
        if role in step.kind.reuse.roles:
            return [f"{had['key']}/"]
        if "content" in had:
            return [had["content"]] if had["content"] == now["content"] else []
        if isinstance(source, Local):
            is_same = "key" not in had and _had_files(source, role, now["files"], twin)
            return [had.get("digest", "")] if is_same else []
        if "key" not in had:
            return []
        if parent := self.builds.of_input(had):
            return [
                f"{had['key']}/{part}"
                for part in possible_subpaths(parent, self.builds)
                if stored_content(twin.stage, role, parent, part, self.builds) == now["content"]
            ]
        return [f"{had['key']}/{source.subpath}"] if had["digest"] == now["digest"] else []

    def _had_same_inputs(self, step: Step, inputs: Inputs, twin: Manifest) -> bool:
        if _has_contents(twin.inputs):
            return _signature(twin, twin.inputs) == _signature(step, inputs)
        read = {role: now for role, now in inputs.items() if role not in DECIDING_ROLES}
        ways = {role: self.identities(step, role, now, twin) for role, now in read.items()}
        if not all(ways.values()) or twin.inputs.keys() - ways.keys():
            return False
        # The twin's key tells which of them it was.
        for chosen in islice(product(*(ways[role] for role in twin.inputs)), _MAX_KEYS_TRIED):
            named = dict(zip(twin.inputs, chosen, strict=True))
            if key_of(step.kind, twin.keyed_settings, named) == twin.key:
                return True
        return False

    def _note(self, name: str, build: Build) -> None:
        self._lists.mkdir(parents=True, exist_ok=True)
        with (self._lists / name).open("a", encoding="utf-8") as handle:
            handle.write(f"{build.folder.relative_to(self.store.workdir)}\n")

    def _listed(self, *names: str) -> list[Build]:
        places: set[str] = set()
        for name in names:
            with suppress(FileNotFoundError):
                places.update((self._lists / name).read_text("utf-8", "replace").split())
        for place in places - self._read.keys():
            self._read[place] = read_build(self.store.workdir / place)
        builds = filter(None, map(self._read.get, sorted(places)))
        return _newest_first([build for build in builds if build.folder.is_dir()])


def _newest_first(builds: list[Build]) -> list[Build]:
    return sorted(builds, key=lambda build: build.manifest.started, reverse=True)


def _has_contents(inputs: Inputs) -> bool:
    return all("content" in one for one in inputs.values())


def _signature(step: Step | Manifest, inputs: Inputs) -> str:
    """Names the list that has the step's twins. Without contents, only its likeness is known."""
    if not _has_contents(inputs):
        return likeness_of(step)
    idle = (*step_type_named(_kind(step)[0]).reuse.roles, *DECIDING_ROLES)
    contents = {role: one["content"] for role, one in inputs.items() if role not in idle}
    return digest_of([likeness_of(step), contents])


def _had_files(source: Local, role: str, files: dict[str, str], twin: Manifest) -> bool:
    """Whether a twin from release 0.1.0 read these files, also those that it didn't hash."""
    had = twin.inputs.get(role, {})
    if not source.listing:
        return bool(had.get("digest") == source.digest)
    hashed = had.get("files", {})
    if source.listing != "modules":
        files, hashed = (files_read(twin.stage, role, each) for each in (files, hashed))
    started = datetime.fromisoformat(twin.started).timestamp()

    def was_read(name: str) -> bool:
        if name in hashed or was_always_hashed(source.listing, name):
            return bool(hashed.get(name) == files[name])
        return Path(source.root, name).stat().st_ctime < started

    return hashed.keys() <= files.keys() and all(map(was_read, files))
