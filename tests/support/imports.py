"""Imports a job file through the command, and reads what it wrote."""

import re
from pathlib import Path

from makelm.cli.main import main
from makelm.config.document import parse_document
from makelm.importers.formats import import_file
from makelm.importers.output import write_import

JOBS = Path(__file__).parents[1] / "importers" / "jobs"


class Imported:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "config.yaml"
        self.study = parse_document(self.config, self.config.read_text()).data
        self.profile = parse_document(folder, (folder / "profile/makelm.yaml").read_text()).data
        self.account = (folder / "import.md").read_text()

    def section(self, title):
        """The text under one heading of import.md, or nothing."""
        match = re.search(rf"^## {title}.*?\n(.*?)(?=^## |\Z)", self.account, re.M | re.S)
        return match[1] if match else ""

    def plan(self):
        where = ["--workdir", self.folder / "work", "--profile", self.folder / "profile"]
        return main(["plan", str(self.config), *map(str, where)])

    def fill_in(self, values):
        """Replace each placeholder by the value for the first words that it holds."""

        def value_for(match):
            return str(next(value for words, value in values.items() if words in match[0]))

        self.config.write_text(re.sub(r"'?FILL_IN.*", value_for, self.config.read_text()))


def edited(folder, name, *edits):
    """A copy of one of our jobs, with each old text replaced by the new one after it."""
    text = (JOBS / name).read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    path = folder / "checkout" / "jobs" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def imported(folder, name, *edits):
    write_import(import_file(edited(folder, name, *edits)), folder / "out", force=True)
    return Imported(folder / "out")


def assert_has(settings, **expected):
    found = {name: settings.get(name, "absent") for name in expected}
    assert found == expected, found
