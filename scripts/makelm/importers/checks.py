"""Checks an imported study and profile, and blames the job file's setting for what is wrong."""

from dataclasses import dataclass
from typing import Any

from makelm.importers.conversion import Conversion, Section
from makelm.importers.options import JobFile, dotted
from makelm.launch.profile import ProfileSettings
from makelm.study.document import Address, Document
from makelm.study.families import SELECTORS, find_family
from makelm.study.fan_out import Entry
from makelm.study.placeholders import is_placeholder
from makelm.study.schema import Study
from makelm.study.validation import validate


@dataclass(frozen=True)
class _Draft(Document):
    file: JobFile
    section: Section

    def place(self, address: Address) -> str:
        known = address
        while known and known not in self.section.origins:
            known = known[:-1]
        return f"{self.file.place(self.section.origins.get(known, ()))} (as {dotted(address)})"


def check_conversion(job: Conversion) -> None:
    """All that `makelm plan` checks without opening a file."""
    draft = _Draft(job.file.path, _filled(job.study.root), {}, job.file, job.study)
    study = validate(Study, draft.data, draft, ())
    for section in SELECTORS:
        for name in getattr(study, section):
            entry = Entry.read(draft, section, name)
            entry.arms(find_family(entry).settings)
    draft = _Draft(job.file.path, job.profile_settings(), {}, job.file, job.profile)
    validate(ProfileSettings, draft.data, draft, ())


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item) for item in value]
    # Valid as a path and as a name on the hub.
    return "filled/in" if is_placeholder(value) else value
