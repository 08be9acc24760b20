"""Streams corpora and GLUE tasks from the hub, through `datasets`, into Parquet files."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
from datasets.exceptions import DatasetNotFoundError, DatasetsError
from huggingface_hub import HfApi

from makelm.data.download.hub import hub_errors, pinned_commit
from makelm.errors import UserError, suggest
from makelm.files import atomic, read_json, write_json
from makelm.store.context import StepContext

log = logging.getLogger(__name__)

BATCH_ROWS = 1000
PART_BYTES = 128 << 20
"""A part ends with the batch that takes its text past this size."""


@dataclass
class _Progress:
    """What the finished parts cover. A pinned commit always yields the same batches."""

    shard: int = 0
    batches_of_shard: int = 0
    parts: int = 0
    documents: int = 0


def download_corpus(context: StepContext) -> dict[str, Any]:
    settings, commit = context.settings, pinned_commit(context, "dataset")
    repo, split = settings["repo"], settings["split"]
    work = context.scratch / commit
    with _open_splits(context, commit) as splits:
        if split not in splits:
            raise UserError(
                f"the dataset '{repo}' has no split '{split}'. {_choices(split, splits)}"
            )
        stream = _select_text(repo, splits[split], settings["text_column"])
        progress = _write_parts(stream, work, settings.get("max_documents"))
    if not progress.documents:
        raise UserError(f"the split '{split}' of the dataset '{repo}' is empty. Name another.")
    for part in range(progress.parts):
        # Linked rather than moved: after a kill at this point, only scratch is kept.
        try:
            (context.folder / _part_name(part)).hardlink_to(work / _part_name(part))
        except OSError:
            shutil.copyfile(work / _part_name(part), context.folder / _part_name(part))
    return {"repo": repo, "revision": commit, "documents": progress.documents}


def download_task(context: StepContext) -> dict[str, Any]:
    """Every split of a subset. The files keep the dataset's label names, which the reader obeys."""
    commit, rows = pinned_commit(context, "dataset"), {}
    folder = context.folder / Path(context.settings.get("subset") or "").name
    folder.mkdir(exist_ok=True)
    with _open_splits(context, commit) as splits:
        for split, stream in splits.items():
            if batches := list(stream.with_format("arrow").iter(BATCH_ROWS)):
                table = pyarrow.concat_tables(batches).combine_chunks()
                if stream.features:
                    table = table.replace_schema_metadata(stream.features.arrow_schema.metadata)
                pyarrow.parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")
                rows[str(split)] = table.num_rows
    return {"repo": context.settings["repo"], "revision": commit, "rows": rows}


@contextmanager
def _open_splits(context: StepContext, commit: str) -> Iterator[dict[str, Any]]:
    repo, subset = context.settings["repo"], context.settings.get("subset")
    # Read the pinned commit alone, without asking the hub's viewer service about it.
    datasets.config.USE_PARQUET_EXPORT = False
    # With the prefix, a local folder of the same name is not taken for the dataset.
    address = f"hf://datasets/{repo}"
    try:
        with hub_errors("dataset", repo, commit):
            try:
                builder = datasets.load_dataset_builder(address, subset, revision=commit)
            except DatasetNotFoundError:
                # `datasets` hides the hub's answer, which says why.
                HfApi().auth_check(repo, repo_type="dataset")
                HfApi().dataset_info(repo, revision=commit)
                raise
            except ValueError:
                subsets = datasets.get_dataset_config_names(address, revision=commit)
                if subset in subsets or (subset is None and len(subsets) == 1):
                    raise
                problem = f"has no subset '{subset}'" if subset else "needs a 'subset'"
                raise UserError(
                    f"the dataset '{repo}' {problem}. {_choices(subset or '', subsets)}"
                ) from None
            yield builder.as_streaming_dataset()
    except (DatasetsError, FileNotFoundError, RuntimeError, ValueError) as error:
        if "scripts are no longer supported" in str(error):
            raise UserError(
                f"the dataset '{repo}' is a loading script, which the datasets library no longer "
                "runs. Name a copy that is stored as Parquet or JSONL."
            ) from None
        raise UserError(
            f"the dataset '{repo}' can't be read at {commit} ({error}). "
            "Run again, or name another revision."
        ) from None


def _choices(given: str, valid: Any) -> str:
    hint = suggest(given, valid)
    return hint if hint.startswith("Choose") else f"{hint} It has: {', '.join(list(valid)[:40])}."


def _select_text(repo: str, stream: Any, column: str) -> Any:
    features = stream.features
    if features is None:  # JSON and CSV datasets need not declare their columns.
        for batch in stream.with_format("arrow").iter(BATCH_ROWS):
            features = datasets.Features.from_arrow_schema(batch.schema)
            break
        else:
            return stream
    kinds = ("string", "large_string")
    with_text = [name for name, kind in features.items() if getattr(kind, "dtype", "") in kinds]
    if column not in with_text:
        raise UserError(
            f"the dataset '{repo}' has no column of text named '{column}'. Set 'text_column'. "
            + _choices(column, with_text)
        )
    return stream.select_columns([column])


def _part_name(index: int) -> str:
    return f"part-{index:05}.parquet"


def _write_parts(stream: Any, work: Path, max_documents: int | None) -> _Progress:
    record = work / "progress.json"
    progress = _Progress(**read_json(record)) if record.exists() else _Progress()
    while progress.shard < stream.num_shards and progress.documents != max_documents:
        shard = stream.shard(stream.num_shards, progress.shard).with_format("arrow")
        batches = islice(shard.iter(BATCH_ROWS), progress.batches_of_shard, None)
        for first in batches:
            with atomic(work / _part_name(progress.parts)) as path:
                _write_part(path, chain([first], batches), progress, max_documents)
            progress.parts += 1
            write_json(record, asdict(progress))
            log.info("Downloaded %s documents.", f"{progress.documents:,}")
            if progress.documents == max_documents:
                return progress
        progress.shard, progress.batches_of_shard = progress.shard + 1, 0
        write_json(record, asdict(progress))
    return progress


def _write_part(
    path: Path, batches: Iterator[Any], progress: _Progress, max_documents: int | None
) -> None:
    first = next(batches)
    schema, size = pyarrow.schema([(first.column_names[0], pyarrow.large_string())]), 0
    with pyarrow.parquet.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_statistics=False
    ) as writer:
        for batch in chain([first], batches):
            room = max_documents - progress.documents if max_documents else None
            texts = batch.column(0)[:room].cast(pyarrow.large_string()).fill_null("")
            writer.write_table(pyarrow.table([texts.combine_chunks()], schema=schema))
            size += texts.nbytes
            progress.batches_of_shard += 1
            progress.documents += len(texts)
            if size >= PART_BYTES or progress.documents == max_documents:
                return
