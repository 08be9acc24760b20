"""What a workdir records of the studies that have run in it, and of its results folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import read_json, recorded_time, write_json
from makelm.planning.steps import Stored
from makelm.store.manifest import Manifest
from makelm.store.store import Store

RECORD = ".makelm.json"


@dataclass(frozen=True)
class StudyRecord:
    """A study file's steps, as they were when it was last run."""

    path: Path
    config: Path
    steps: dict[Stored, str]
    """Each with its name."""
    time: float


def open_store(workdir: Path) -> Store:
    store = Store(workdir)
    if not (store.root / "studies").is_dir() and not (store.root / "locks").is_dir():
        raise UserError(f"no study has run in {store.workdir}. Name the workdir with --workdir.")
    return store


def study_records(store: Store) -> list[StudyRecord]:
    """Oldest first."""
    records = []
    for path in (store.root / "studies").glob("*.json"):
        try:
            stored = read_json(path)
            steps = {Stored(stage, key): name for key, (stage, name) in stored["steps"].items()}
            records.append(StudyRecord(path, Path(stored["config"]), steps, recorded_time(path)))
        except (ValueError, KeyError, TypeError) as error:
            hint = "Delete it, and run each of this workdir's studies again to record them."
            raise UserError(f"{path} is damaged ({error}). {hint}") from None
    return sorted(records, key=lambda record: record.time)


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
