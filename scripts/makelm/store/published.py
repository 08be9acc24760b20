"""The record of what makelm put in `WORKDIR/results`. Other files there are the user's."""

import os
from pathlib import Path
from typing import Any

from makelm.files import read_json, write_json
from makelm.store.manifest import Manifest
from makelm.store.store import Store

RECORD = ".makelm.json"


def results_folder(workdir: Path) -> Path:
    return workdir / "results"


def read_record(workdir: Path) -> dict[str, Any]:
    try:
        return dict(read_json(results_folder(workdir) / RECORD))
    except (OSError, ValueError):
        return {"key": None, "files": []}


def write_record(workdir: Path, key: str | None, files: list[str]) -> None:
    write_json(results_folder(workdir) / RECORD, {"key": key, "files": sorted(files)})


def is_published(store: Store, report: Manifest) -> bool:
    record = read_record(store.workdir)
    folder = results_folder(store.workdir)
    return record["key"] == report.key and all(
        os.path.lexists(folder / name) for name in record["files"]
    )
