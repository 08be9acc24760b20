"""Checks an imported study and profile, and blames the job file's setting for what is wrong."""

from dataclasses import dataclass
from typing import Any

from makelm.config.document import Address, Document, is_placeholder
from makelm.config.schema import Study
from makelm.config.validation import validate
from makelm.importers.conversion import Conversion, Section
from makelm.importers.options import JobFile, dotted
from makelm.launch.profile import ProfileSettings
from makelm.planning.fan_out import Entry
from makelm.planning.graph import find_spec
from makelm.planning.specs import SELECTORS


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
            entry.arms(find_spec(entry).sections[section].settings)
    draft = _Draft(job.file.path, job.profile_settings(), {}, job.file, job.profile)
    validate(ProfileSettings, draft.data, draft, ())


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item) for item in value]
    # Valid as a path and as a name on the hub.
    return "filled/in" if is_placeholder(value) else value
