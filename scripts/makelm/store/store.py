"""The layout of `WORKDIR/store`, and the few ways in which it changes."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from makelm.files import follow_umask, sync, write_json
from makelm.planning.content import checksum
from makelm.planning.steps import STAGES, Input, Local, Stored
from makelm.store.manifest import Manifest, read_manifest

MANIFEST = "manifest.json"
SCRATCH = "scratch"
LOG = "log.txt"
HISTORY = "history.jsonl"
ROW_LOSSES = "row-losses.json"
IDS = "ids.json"
"""By split, the ids that a user's file gives its examples. No step reads them."""
PROGRESS = "progress.json"
FAILURE = "failure.txt"
DIVERGED = "diverged.txt"
# These tell how a step went, and are not outputs: a faithful rebuild may differ in them.
_RECORDS = (MANIFEST, SCRATCH, LOG, HISTORY, ROW_LOSSES, IDS, PROGRESS, FAILURE)


class Store:
    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir.resolve()
        self.root = self.workdir / "store"

    def folder(self, step: Stored) -> Path:
        return self.root / step.stage / step.key

    def path(self, source: Stored) -> Path:
        return self.folder(source) / source.subpath

    def locate(self, source: Input) -> Path:
        """Where a step's input lies, in the store or outside it."""
        return Path(source.root) if isinstance(source, Local) else self.path(source)

    def lock_path(self, step: Stored) -> Path:
        # Outside the step's folder, which may be moved away while others wait for the lock.
        return self.root / "locks" / step.key

    def manifest(self, step: Stored) -> Manifest | None:
        return read_manifest(self.folder(step) / MANIFEST)

    def stored(self) -> Iterator[Stored]:
        """Every step that has a folder, finished or not."""
        for stage in STAGES:
            for folder in sorted((self.root / stage).glob("*/")):
                yield Stored(stage, folder.name)

    def clear_outputs(self, step: Stored) -> None:
        """Remove what a failed attempt left, except its checkpoints and log."""
        for path in self.folder(step).iterdir():
            if path.name not in (SCRATCH, LOG):
                remove(path)

    def seal_outputs(self, step: Stored) -> dict[str, dict[str, Any]]:
        """Force the outputs to disk, so that no manifest outlives them, and list them."""
        folder = self.folder(step)
        outputs = {}
        for parent, subfolders, names in os.walk(folder):
            if parent == str(folder):
                subfolders[:] = [name for name in subfolders if name not in _RECORDS]
                names = [name for name in names if name not in _RECORDS]
            for path in (Path(parent, name) for name in names):
                if path.is_file():
                    follow_umask(path)
                    sync(path)
                    listed = {"bytes": path.stat().st_size, "checksum": checksum(path)}
                    outputs[str(path.relative_to(folder))] = listed
            sync(Path(parent))
        return dict(sorted(outputs.items()))

    def commit(self, step: Stored, manifest: Manifest) -> None:
        folder = self.folder(step)
        write_json(folder / MANIFEST, asdict(manifest))
        sync(folder)
        remove(folder / SCRATCH)
        remove(folder / PROGRESS)

    def damage(self, step: Stored, manifest: Manifest, *, thorough: bool = False) -> str | None:
        """What is wrong with a finished step's files: by size, or with `thorough` by checksum."""
        folder = self.folder(step)
        for name, listed in manifest.outputs.items():
            try:
                size = (folder / name).stat().st_size
            except (FileNotFoundError, NotADirectoryError):
                return f"{name} is missing"
            if size != listed["bytes"] or (
                thorough and checksum(folder / name) != listed["checksum"]
            ):
                return f"{name} has changed"
        return None

    def restore(self, step: Stored, retired: Path) -> None:
        """Undo `retire`."""
        remove(self.folder(step))
        shutil.move(retired, self.folder(step))
        remove(self.folder(step) / SCRATCH)

    def retire(self, step: Stored) -> None:
        """Move a step to `retired/`, so that it runs again and nothing is lost."""
        if self.folder(step).exists():
            name = (
                f"{time.strftime('%Y%m%d-%H%M%S')}-{step.stage}-{step.key}-{uuid.uuid4().hex[:4]}"
            )
            target = self.workdir / "retired" / name
            target.parent.mkdir(exist_ok=True)
            shutil.move(self.folder(step), target)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
