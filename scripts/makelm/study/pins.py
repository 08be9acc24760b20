"""The `pins` section, with which `results/study.yaml` holds a study to the inputs that it had."""

import logging
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from makelm import __version__
from makelm.study.content import ContentCache
from makelm.study.document import Document
from makelm.study.settings import OneOrMore, Settings
from makelm.study.steps import Local, Step, digest_of

log = logging.getLogger(__name__)

# Beyond this a folder is pinned as a whole, to keep the file readable.
_MAX_NAMED_FILES = 2000
_MAX_SHOWN = 10
_CURE = "Restore the data, or remove the pin to accept other numbers."


class Pins(Settings):
    makelm: str | None = None
    """The release that made the results. Another one warns."""
    python: str | None = None
    """The Python whose documentation was the `python-docs` corpus. Another one is refused."""
    base: OneOrMore[str] = Field(default_factory=list)
    """Where relative paths start, in place of this file's folder: the first that exists."""
    revisions: dict[str, str] = Field(default_factory=dict)
    """The commit of each hub source, or an NGC model's version, named as in `makelm.lock`."""
    files: dict[str, str] = Field(default_factory=dict)
    """The checksum of each local file."""
    folders: dict[str, OneOrMore[str]] = Field(default_factory=dict)
    """For a folder of very many files, one checksum for each set of them that is read."""

    @field_validator("revisions")
    @classmethod
    def _cannot_move(cls, revisions: dict[str, str]) -> dict[str, str]:
        for source, revision in revisions.items():
            pattern = r"\w[\w.+-]*" if source.startswith("ngc:") else "[0-9a-f]{40}"
            if not re.fullmatch(pattern, revision):
                raise ValueError(f"'{revision}' pins nothing. Copy {source} from makelm.lock")
        return revisions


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
    """A folder that has gained a file is another input too."""
    if not pins.files and not pins.folders:
        return
    pinned = {document.locate(name) for name in pins.files}
    above = {folder for path in pinned for folder in path.parents}
    folders = {document.locate(name): digests for name, digests in pins.folders.items()}
    problems = []
    for source in _local_inputs(steps):
        root = Path(source.root)
        if root in folders:
            if _listing_digest(source) not in folders[root]:
                problems.append(f"the files in {root} have changed")
        elif root in above:
            paths = (root / name for name in source.files)
            problems += [f"{path} is new" for path in paths if path.resolve() not in pinned]
    _refuse(document, problems)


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
        message = f"these are not the files that the results came from:{listed}\n{_CURE}"
        raise document.error(("pins", "files"), message)
