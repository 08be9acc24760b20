"""Writes an import's files, and never over a file that differs."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from makelm.assets import assets_folder
from makelm.errors import UserError
from makelm.files import write_text
from makelm.importers.account import full_account
from makelm.importers.conversion import Conversion
from makelm.study.placeholders import find_placeholders
from makelm.study.schema import Study

ACCOUNT = "import.md"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        # A placeholder gets a line of its own.
        is_plain = not any(find_placeholders(data))
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_plain)


_Dumper.add_representer(list, _Dumper.represent_list)
# Quotes text such as 1e3, which PyYAML takes for text and a study for a number.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d._]+([eE][-+]?\d+)?$"), list("-+.0123456789")
)


def write_import(job: Conversion, folder: Path, *, force: bool) -> None:
    files = {folder / name: content for name, content in _contents(job).items()}
    try:
        for path, content in files.items():
            if os.path.lexists(path) and path.resolve() == job.file.path.resolve():
                raise UserError(f"{path} is the file to import. Choose another --output.")
            is_free = not os.path.lexists(path) or path.read_bytes() == content.encode()
            if not (is_free or force):
                raise UserError(
                    f"{path} exists, with other content. Choose another --output, or add --force "
                    "to replace it."
                )
        for path, content in files.items():
            write_text(path, content)
    except OSError as error:
        place = error.filename or folder
        raise UserError(f"{place}: {error.strerror}. Choose another --output.") from None


def _contents(job: Conversion) -> dict[str, str]:
    head = f"# Imported from {job.tool}. {ACCOUNT} says what became of each setting.\n"
    sections = (name for name in Study.model_fields if name in job.study.root)
    snakemake = assets_folder() / "profiles" / job.base_profile / "config.yaml"
    return {
        "config.yaml": head + "\n".join(_dump({name: job.study.root[name]}) for name in sections),
        "profile/config.yaml": snakemake.read_text(encoding="utf-8"),
        "profile/makelm.yaml": head + _dump(job.profile_settings()),
        ACCOUNT: full_account(job),
    }


def _dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)
