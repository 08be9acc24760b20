"""Holds a study to its `pins`, and records what a later run should be pinned to."""

import logging
import os
import platform
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from makelm.config.document import Document
from makelm.config.schema import Pins
from makelm.config.settings import as_list
from makelm.errors import name_some
from makelm.planning.content import ContentCache
from makelm.planning.model_files import was_always_hashed
from makelm.planning.steps import Local, Step, digest_of
from makelm.version import __version__

log = logging.getLogger(__name__)

# Beyond this a folder is pinned as a whole, to keep the file readable.
_MAX_NAMED_FILES = 2000
_MAX_SHOWN = 10
_HINT = "Restore the data, or remove the pin to accept other numbers."


@dataclass(frozen=True)
class PinnedDocument(Document):
    """Starts relative paths at `base`, and remembers how each path was written."""

    base: Path = Path()
    written: dict[Path, str] = field(default_factory=dict)

    @classmethod
    def of(cls, document: Document, pins: Pins) -> "PinnedDocument":
        bases = [document.resolve(written) for written in pins.base] or [document.resolve(".")]
        base = next((base for base in bases if os.path.isdir(base)), None)  # noqa: PTH112
        if base is None:
            message = "no such folder. Name the one where the study's relative paths start."
            raise document.error(("pins", "base"), message)
        return cls(document.path, document.data, document.lines, base, spellings=document.spellings)

    def locate(self, written: str) -> Path:
        return Document(self.base / self.path.name, {}, {}).resolve(written)

    def resolve(self, written: str) -> Path:
        path = self.locate(written)
        self.written.setdefault(path, written)
        return path

    def spell(self, path: Path) -> str:
        """`path` in the study's own terms, which hold wherever its links lead."""
        for start in (path, *path.parents):
            if (written := self.written.get(start)) and not Path(written).is_absolute():
                return str(Path(written) / path.relative_to(start))
        return str(path)


@dataclass(frozen=True)
class StudySource:
    """What the report needs to write the study down again, pinned."""

    data: dict[str, Any] = field(default_factory=dict)
    """The study, with all pins but those that only its downloads know."""
    hub_steps: dict[str, str] = field(default_factory=dict)
    """By a download's key, its source as `makelm.lock` names it."""


def hub_source(step: Step) -> str | None:
    """A download's name in `makelm.lock`, if what it fetches may change."""
    settings = step.keyed_settings
    if step.kind.name == "ngc_model":
        return None if settings["version"] else f"ngc:{settings['model']}"
    if step.kind.stage != "download" or "repo" not in settings:
        return None
    other = "space" if step.kind.name == "hub_metric" else "model"
    repo_type = "dataset" if "subset" in settings else other
    return f"{repo_type}:{settings['repo']}@{settings['revision'] or 'main'}"


def revision_field(source: str) -> str:
    """The name of the revision in its download's settings and result."""
    return "version" if source.startswith("ngc:") else "revision"


def pin_revision(step: Step, pins: Pins) -> Step:
    """The key stays, so that the pinned study shares its steps with the original."""
    if (source := hub_source(step) or "") not in pins.revisions:
        return step
    return replace(step, settings={**step.settings, revision_field(source): pins.revisions[source]})


def check_pinned_files(document: PinnedDocument, pins: Pins, content: ContentCache) -> None:
    if pins.makelm not in (None, __version__):
        log.warning(
            "Warning: the results came from makelm %s; this is %s.", pins.makelm, __version__
        )
    if pins.python not in (None, platform.python_version()):
        message = f"python-docs was Python {pins.python}'s documentation. Use that Python"
        raise document.error(("pins", "python"), f"{message}, or remove the pin.")
    problems = []
    for name, expected in pins.files.items():
        path = document.locate(name)
        if not os.path.isfile(path):  # noqa: PTH113
            problems.append(f"{path} is missing (if it lies elsewhere, set pins.base)")
        elif content.checksum(path) != expected:
            problems.append(f"{path} has changed")
    _refuse(document, problems)


def check_nothing_added(document: PinnedDocument, pins: Pins, steps: Iterable[Step]) -> None:
    """A folder that has gained a file is another input too, and so is a file at another path."""
    steps = list(steps)
    _check_revisions_used(document, pins, steps)
    if not pins.files and not pins.folders:
        return
    pinned = {document.locate(name): checksum for name, checksum in pins.files.items()}
    above = {folder for path in pinned for folder in path.parents}
    folders = {document.locate(name): digests for name, digests in pins.folders.items()}
    idle: dict[Path, Any] = {**pinned, **folders}
    problems, unpinned = [], {}
    for source in _local_inputs(steps):
        root = Path(source.root)
        if root in folders:
            idle.pop(root, None)
            if _listing_digest(source) not in folders[root]:
                problems.append(f"the files in {root} have changed")
            continue
        if len(source.files) > _MAX_NAMED_FILES and root not in above:
            unpinned[root] = _listing_digest(source)
            continue
        for name, checksum in zip(source.files, source.checksums, strict=True):
            if (path := (root / name).resolve()) in pinned:
                idle.pop(path, None)
            elif root in above and was_always_hashed(source.listing, name):
                problems.append(f"{root / name} is new")
            else:
                unpinned[root / name] = checksum
    _refuse(document, problems)
    _account_for(document, idle, unpinned)


def _account_for(
    document: PinnedDocument, idle: dict[Path, Any], unpinned: dict[Path, str]
) -> None:
    """Pins that hold nothing, and files that no pin holds. A faithful copy is as good as pinned."""
    expected = {checksum for pin in idle.values() for checksum in as_list(pin)}
    found = set(unpinned.values())
    unread = [path for path, pin in idle.items() if found.isdisjoint(as_list(pin))]
    others = [path for path, checksum in unpinned.items() if checksum not in expected]
    place = document.place(("pins", "files"))
    if unread:
        log.warning("Warning: %s: pinned, but not read: %s.", place, name_some(unread))
    if others:
        log.warning(
            "Warning: %s: no pin holds %s, so the results may have come from other data.",
            place, name_some(others),
        )  # fmt: skip


def _check_revisions_used(document: PinnedDocument, pins: Pins, steps: list[Step]) -> None:
    if not pins.revisions:
        return
    sources = set(filter(None, map(hub_source, steps)))
    place = document.place(("pins", "revisions"))
    if idle := sorted(pins.revisions.keys() - sources):
        log.warning("Warning: %s: pinned, but not fetched: %s.", place, name_some(idle))
    if unpinned := sorted(sources - pins.revisions.keys()):
        log.warning("Warning: %s: no pin holds %s.", place, name_some(unpinned))


def describe_source(
    document: PinnedDocument, steps: Iterable[Step], planned: Iterable[tuple[str, ...]]
) -> StudySource:
    """`planned` has the section and name of each entry that the results rest on."""
    steps = list(steps)
    data = {name: part for name, part in document.data.items() if name not in ("tracking", "pins")}
    for section, name in planned:
        # An empty workdir has no stored result for a disabled entry.
        entry = {key: value for key, value in data[section][name].items() if key != "enabled"}
        data[section] = {**data[section], name: entry}
    files: dict[str, str] = {}
    folders = defaultdict(list)
    for source in _local_inputs(steps):
        root = Path(document.spell(Path(source.root)))
        if len(source.files) > _MAX_NAMED_FILES:
            folders[str(root)].append(_listing_digest(source))
        else:
            names = (str(root / name) for name in source.files)
            files |= zip(names, source.checksums, strict=True)
    uses_python = any(step.kind.name == "python_docs" for step in steps)
    data["pins"] = {
        "makelm": __version__,
        "python": platform.python_version() if uses_python else None,
        "base": str(document.base),
        "revisions": {},
        "files": dict(sorted(files.items())),
        "folders": dict(folders),
    }
    return StudySource(data, {step.key: hub for step in steps if (hub := hub_source(step))})


def _local_inputs(steps: Iterable[Step]) -> list[Local]:
    # By digest, since hashing a listing for each of many trials would not be linear.
    sources = (source for step in steps for source in step.inputs.values())
    return list({(s.root, s.digest): s for s in sources if isinstance(s, Local)}.values())


def _listing_digest(source: Local) -> str:
    return digest_of([source.files, source.checksums])


def _refuse(document: Document, problems: list[str]) -> None:
    if problems:
        more = [f"and {len(problems) - _MAX_SHOWN} more"] if len(problems) > _MAX_SHOWN else []
        listed = "".join(f"\n  {line}" for line in [*problems[:_MAX_SHOWN], *more])
        message = f"these are not the files that the results came from:{listed}\n{_HINT}"
        raise document.error(("pins", "files"), message)
