"""Tells the formats apart by their content, and hands a file to its importer."""

import re
from pathlib import Path

from makelm.config.document import read_small_file
from makelm.errors import UserError
from makelm.importers import beaker, customizer, extremebert, philly
from makelm.importers.checks import check_conversion
from makelm.importers.conversion import Conversion
from makelm.importers.job_files import parse_job_file
from makelm.importers.megatron import import_megatron
from makelm.importers.options import JobFile

_BY_TOP_KEYS = (
    (customizer.KEYS, customizer.import_customizer),
    (beaker.KEYS, beaker.import_beaker),
    (philly.KEYS, philly.import_philly),
    (extremebert.SECTIONS, extremebert.import_extremebert),
)
_FORMATS = (
    "ExtremeBERT's pipeline YAML, a Beaker spec for Tk-Instruct, a Philly job for Optimus, "
    "a PJM script for Megatron, or NeMo Customizer's values"
)


def import_file(path: Path) -> Conversion:
    job = _convert(JobFile(path), re.sub(r"\r\n?", "\n", read_small_file(path)))
    check_conversion(job)
    return job


def _convert(file: JobFile, text: str) -> Conversion:
    if re.search(r"^#PJM\s", text, re.MULTILINE):
        return import_megatron(file, text)
    if text.startswith("#!") or file.path.suffix == ".sh":
        raise UserError(f"{file.path}: this script has no #PJM lines. Give {_FORMATS}.")
    document = parse_job_file(file.path, text)
    if "$schema" in document.data and "properties" in document.data:
        raise UserError(f"{file.path}: this is a schema. Give the file of values that it checks.")
    for keys, convert in _BY_TOP_KEYS:
        # Case tells ExtremeBERT's PRETRAIN from a study's pretrain; Philly's keys vary in it.
        fold = str.lower if keys is philly.KEYS else str
        if set(map(fold, keys)) & set(map(fold, document.data)):
            return convert(file, document)
    raise UserError(f"{file.path}: its format is unknown. Give {_FORMATS}.")
