"""Writes an import's files, and never over a file that differs."""

import os
from pathlib import Path

from makelm.assets import assets_folder
from makelm.config.document import to_yaml
from makelm.config.schema import Study
from makelm.errors import UserError
from makelm.files import write_text
from makelm.importers.account import full_account
from makelm.importers.conversion import Conversion

ACCOUNT = "import.md"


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
    study = "\n".join(to_yaml({name: job.study.root[name]}) for name in sections)
    snakemake = assets_folder() / "profiles" / job.base_profile / "config.yaml"
    return {
        "config.yaml": head + study,
        "profile/config.yaml": snakemake.read_text(encoding="utf-8"),
        "profile/makelm.yaml": head + to_yaml(job.profile_settings()),
        ACCOUNT: full_account(job),
    }
