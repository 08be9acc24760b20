"""Downloads a metric of the `evaluate` library, so that scoring needs no network."""

import shutil
from pathlib import Path
from typing import Any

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
                f"'{repo}' is not a metric of evaluate: it has no {script}. Check the name."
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
    from datasets import DownloadConfig
    from evaluate.loading import LocalEvaluationModuleFactory, import_main_class

    downloads = DownloadConfig(
        cache_dir=str(cache), use_etag=False, extract_compressed_file=True, force_extract=True
    )
    try:
        # The steps of `evaluate.load`, which for a script's own imports ignores `downloads`.
        module = LocalEvaluationModuleFactory(str(script), download_config=downloads).get_module()
        metric_class = import_main_class(module.module_path)
        metric = metric_class(keep_in_memory=True, cache_dir=str(scratch), hash=module.hash)
        metric.download_and_prepare(download_config=downloads)
        return metric
    except Exception as error:  # Anything can go wrong in another's code.
        raise UserError(
            f"the metric {script.name} can't be loaded ({type(error).__name__}: {error}). It must "
            "define an evaluate.Metric, with one import on a line, and its libraries installed."
        ) from error
