"""Decides whether a job that ended unfinished gets another attempt."""

import os
from contextlib import suppress
from pathlib import Path

from makelm.launch.jobs import Job
from makelm.store.store import MANIFEST, SCRATCH, Store


class Attempts:
    def __init__(self, store: Store, job: Job) -> None:
        self._store, self._job = store, job
        self._seen = self._saved_work()
        self.setbacks = 0
        """Failed or fruitless attempts since the last progress."""

    def go_on(self, retries: int, *, failed: bool) -> bool:
        """Call when an attempt has ended. `failed` is false if it was only stopped."""
        saved = self._saved_work()
        progressed = bool(saved - self._seen)
        self._seen |= saved
        if progressed:
            self.setbacks = 0
        self.setbacks += failed or not progressed
        return self.setbacks <= retries

    def _saved_work(self) -> set[tuple[Path, int]]:
        """Read from the store, since a job that loses its node can't report."""
        saved = set()
        for folder in (self._store.folder(step.output()) for step in self._job.steps):
            if (folder / MANIFEST).exists():
                saved.add((folder, 0))
            for inputs in (folder / SCRATCH).glob("*/"):
                for parent, subfolders, names in os.walk(inputs):
                    subfolders[:] = filter(_is_whole, subfolders)
                    for path in (Path(parent, name) for name in filter(_is_whole, names)):
                        # The same checkpoint, saved again, may differ in size.
                        grows = not path.name.startswith("checkpoint-")
                        with suppress(FileNotFoundError):
                            saved.add((path, path.stat().st_size if grows else 0))
        return saved


def _is_whole(name: str) -> bool:
    return not name.startswith((".", "tmp")) and not name.endswith(".tmp")
