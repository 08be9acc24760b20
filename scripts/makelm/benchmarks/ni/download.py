"""Downloads the tasks of Super-NaturalInstructions that a study uses, at a pinned commit."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from makelm.benchmarks.ni.tasks import LIST_FILES, choose_tasks, read_lists
from makelm.data.download.url import fetch
from makelm.errors import UserError
from makelm.store.context import StepContext

log = logging.getLogger(__name__)

REPOSITORY = "https://raw.githubusercontent.com/allenai/natural-instructions"
_PARALLEL_FILES = 4


def download_tasks(context: StepContext) -> dict[str, Any]:
    settings, lists = context.settings, f"splits/{context.settings['track']}"

    def get(name: str) -> None:
        path = context.scratch / name
        if not path.exists():
            _download(f"{REPOSITORY}/{settings['commit']}/{quote(name)}", path)

    files = [f"{lists}/{LIST_FILES[split]}" for split in ("train", "test")]
    for name in files:
        get(name)
    known = read_lists(context.scratch / lists) | settings["lists"]
    names = choose_tasks(known, settings["split"], settings["track"])
    log.info("%s: fetching %d task files", context.name, len(names))
    files += [f"tasks/{name}.json" for name in names]
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        list(pool.map(get, files))
    for name in files:
        (context.folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(context.scratch / name, context.folder / name)
    return {"commit": settings["commit"], "tasks": len(names)}


def _download(url: str, path: Path) -> None:
    partial = path.with_suffix(".part")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    fetch(url, partial)
    try:
        if path.suffix == ".json":
            json.loads(partial.read_bytes())
    except ValueError:
        partial.unlink()
        raise UserError(f"{url} came as broken JSON. Check the network, and run again.") from None
    partial.replace(path)
