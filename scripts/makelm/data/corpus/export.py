"""Cleans files without a study or a store, by the same steps, for `makelm tokenize`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from makelm.config.datasets import Filter
from makelm.data.corpus.shards import worker_pool
from makelm.planning import cleaning
from makelm.planning.corpus_files import list_corpus_files
from makelm.planning.steps import StepType
from makelm.plugins import defines, load_function
from makelm.store.context import StepContext


def clean_files(
    files: Sequence[Path],
    reading: Mapping[str, Any],
    filters: Sequence[Filter],
    *,
    minhash: bool,
    folder: Path,
    workers: int,
) -> tuple[list[Path], list[dict[str, Any]]]:
    """The cleaned files, which are under `folder`, and each stage's counts."""
    name, files, stages = str(files[0]), list(files), list[dict[str, Any]]()
    code = [{"code": _code_of(*one.plugin)} if one.plugin else {} for one in filters]
    of_filters = [cleaning.filter_settings(one) for one in filters]
    packages = cleaning.installed_versions(cleaning.MINHASH_PACKAGES if minhash else ())
    paths: dict[str, Path] = {}
    results: dict[str, dict[str, Any]] = {}

    def run(kind: StepType, role: str, settings: Mapping[str, Any], **inputs: Path) -> None:
        """What the step makes becomes the input `role` of those after it."""
        own = folder / (f"{kind.name}-{len(stages)}" if kind == cleaning.FILTER else kind.name)
        context = StepContext(
            name, {**reading, **settings}, own, own.with_suffix(".scratch"), paths | inputs,
            {"corpus": list(files)}, results,
        )  # fmt: skip
        if workers > 1:
            parts = [replace(context, part=part, num_parts=workers) for part in range(workers)]
            with worker_pool(workers) as pool:
                list(pool.map(load_function(str(kind.part_function)), parts))
        results[role] = load_function(kind.function)(context)
        for spent in filter(None, (context.scratch, paths.get(role))):
            shutil.rmtree(spent, ignore_errors=True)
        paths[role] = own

    for settings, inputs in zip(of_filters, code, strict=True):
        run(cleaning.FILTER, "earlier", settings, **inputs)
        stages = results["earlier"]["stages"]
    if results.pop("earlier", None):
        files, reading = list_corpus_files(paths["earlier"]), cleaning.CLEANED_READING
    if minhash:
        run(cleaning.SIGNATURES, "signatures", {"packages": packages})
        run(cleaning.CLUSTERS, "clusters", {})
        run(cleaning.DEDUPLICATE, "unique", {})
        read, last = results["unique"]["stages"]
        files, stages = list_corpus_files(paths["unique"]), [*(stages or [read]), last]
    return files, [{key: one[key] for key in one if key != "examples"} for one in stages]


def _code_of(file: str, function: str) -> Path:
    defines(path := Path(file).absolute(), function)
    return path
