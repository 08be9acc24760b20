"""Downloads a metric of the `evaluate` library, so that scoring needs no network."""

import shutil
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import HfApi, hf_hub_download

from makelm.data.download.hub import hub_errors, pinned_commit
from makelm.errors import UserError
from makelm.store.context import StepContext

CACHE = "cache"
"""The folder for what a metric's own code fetches."""


def download_metric(context: StepContext) -> dict[str, Any]:
    repo, commit = context.settings["repo"], pinned_commit(context, "space")
    script = f"{repo.rpartition('/')[2]}.py"
    with hub_errors("space", repo, commit):
        listing = HfApi().space_info(repo, revision=commit).siblings or ()
        names = [file.rfilename for file in listing if "/" not in file.rfilename]
        if script not in names:
            raise UserError(
                f"'{repo}' is no metric of evaluate: it has no {script}. Check the name."
            )
        for name in (name for name in names if name.endswith(".py")):
            path = hf_hub_download(
                repo, name, repo_type="space", revision=commit, local_dir=context.scratch
            )
            shutil.copyfile(path, context.folder / name)
    # Loading it fetches the files that it refers to, and shows now whether a library is lacking.
    load_metric(context.folder / script, context.folder / CACHE, context.scratch)
    return {"repo": repo, "revision": commit, "script": script}


def load_metric(script: Path, cache: Path, scratch: Path) -> Any:
    import evaluate
    from datasets import DownloadConfig

    downloads = DownloadConfig(cache_dir=str(cache), use_etag=False, extract_compressed_file=True)
    try:
        # For a script's own imports the library ignores the settings that it is given.
        with mock.patch("evaluate.loading.DownloadConfig", lambda **_: downloads):
            return evaluate.load(
                str(script), keep_in_memory=True, cache_dir=str(scratch), download_config=downloads
            )
    except Exception as error:  # Anything can go wrong in another's code.
        raise UserError(
            f"the metric {script.name} can't be loaded ({type(error).__name__}: {error}). It must "
            "define an evaluate.Metric, with one import on a line, and its libraries installed."
        ) from error
