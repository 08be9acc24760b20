"""Streams corpora and GLUE tasks from the hub, through `datasets`, into Parquet files.

The library's own reader hands a Python file to Arrow's scanner, whose threads go on reading after
the caller has stopped or failed, and abort the process when it exits (apache/arrow#45214).
"""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
from datasets.builder import Key
from datasets.exceptions import DatasetNotFoundError, DatasetsError
from datasets.packaged_modules.parquet.parquet import Parquet
from datasets.table import table_cast
from datasets.utils.file_utils import xopen
from fsspec.caching import ReadAheadCache
from huggingface_hub import HfApi

from makelm.data.download.hub import hub_errors, pinned_commit
from makelm.errors import UserError, name_some, suggest
from makelm.files import atomic, link_or_copy, read_json, write_json
from makelm.store.context import StepContext

BUFFER_BYTES = 2 << 20
MAX_READ_AHEAD_BYTES = 64 << 20
"""Requests grow with what has been read, so that a short read wastes little."""
_MAX_GAP_SHARE = 0.1
"""Other columns are fetched along only if they add at most this much: it saves a request."""
log = logging.getLogger(__name__)

BATCH_ROWS = 1000
PART_BYTES = 128 << 20
"""A part ends with the batch that takes its text past this size."""


class ParquetReader:
    """Takes the place of the Parquet builder's `_generate_tables`, and obeys its settings."""

    def __init__(self, builder: Any, batch_rows: int, column: str | None) -> None:
        self._config, self._info = builder.config, builder.info
        self._batch_rows, self._column = batch_rows, column

    def __call__(self, files: Sequence[str], **_: Any) -> Iterator[tuple[Any, Any]]:
        for file_index, address in enumerate(files):
            try:
                for index, table in enumerate(self._tables(address)):
                    yield Key(file_index, index), table
            except (ValueError, OSError) as error:
                # Arrow reports a damaged page as a bare OSError. The network's have own types.
                if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
                    raise
                if self._config.on_bad_files == "error":
                    raise ValueError(f"{address.rpartition('/')[2]}: {error}") from error
                log.warning("Skipping %s, as the dataset's card asks: %s", address, error)

    def _tables(self, address: str) -> Iterator[Any]:
        schema, columns = self._info.features.arrow_schema, self._config.columns
        if self._column:
            schema, columns = pyarrow.schema([schema.field(self._column)]), [self._column]
        filters = self._config.filters
        # A dataset's card may filter by any column.
        for table in read_tables(address, columns if filters is None else None, self._batch_rows):
            if filters is not None:
                table = table.filter(pyarrow.parquet.filters_to_expression(filters))
                table = table.select(columns or table.column_names)
            yield table_cast(table, schema)


def read_tables(address: str, columns: Sequence[str] | None, batch_rows: int) -> Iterator[Any]:
    """Nothing is being read while the caller has a table, so it may stop after any."""
    with xopen(address, "rb") as file:
        cache = _SpanCache(0, file._fetch_range, file.size)
        file.cache = cache
        # With a buffer, a large row group is streamed too.
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=BUFFER_BYTES)
        chunks = _column_chunks(parquet, columns)
        cache.spans = _spans(chunks)
        if not all(chunk.statistics and chunk.statistics.null_count == 0 for chunk in chunks):
            # With nulls, a table's size in bytes depends on how it was cut, and sizes decide where
            # a corpus's parts end. So such a file is cut as the library cuts it.
            batch_rows = parquet.metadata.row_group(0).num_rows or batch_rows
        for group in range(parquet.num_row_groups):
            for batch in parquet.iter_batches(batch_rows, [group], columns, use_threads=False):
                yield pyarrow.Table.from_batches([batch])


class _SpanCache(ReadAheadCache):  # type: ignore[misc]
    """Reads ahead, but never past the end of a span of wanted bytes."""

    spans: Sequence[tuple[int, int]] = ()

    def _fetch(self, start: int, end: int) -> bytes:
        index = bisect_right(self.spans, start, key=lambda span: span[0])
        wanted = self.spans[index - 1][1] - end if index else 0
        self.blocksize = max(0, min(wanted, self.total_requested_bytes, MAX_READ_AHEAD_BYTES))
        return bytes(super()._fetch(start, end))


def _column_chunks(parquet: Any, columns: Sequence[str] | None) -> list[Any]:
    paths = parquet.reader.column_paths
    wanted = [index for index, path in enumerate(paths) if columns is None or path[0] in columns]
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return [group.column(index) for group in groups for index in wanted]


def _spans(chunks: Sequence[Any]) -> list[tuple[int, int]]:
    """The byte ranges that hold `chunks`, in order, with close ones joined."""
    spans: list[tuple[int, int]] = []
    for start, size in sorted(
        (chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size)
        for chunk in chunks
    ):
        end = start + size
        if spans and start - spans[-1][1] <= _MAX_GAP_SHARE * size:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


@dataclass
class _Progress:
    """What the finished parts cover. A pinned commit always yields the same batches."""

    shard: int = 0
    batches_of_shard: int = 0
    parts: int = 0
    documents: int = 0


def download_corpus(context: StepContext) -> dict[str, Any]:
    settings, commit = context.settings, pinned_commit(context, "dataset")
    work = context.scratch / commit
    with open_corpus(context, commit) as stream:
        progress = _write_parts(stream, work, settings.get("max_documents"))
    if not progress.documents:
        raise empty_split(context)
    for part in range(progress.parts):
        # Linked rather than moved: after a kill at this point, only scratch is kept.
        link_or_copy(work / _part_name(part), context.folder / _part_name(part))
    return {"repo": settings["repo"], "revision": commit, "documents": progress.documents}


@contextmanager
def open_corpus(context: StepContext, commit: str) -> Iterator[Any]:
    """The text column of the step's split, as a stream with a shard for each file."""
    repo, split, column = (context.settings[name] for name in ("repo", "split", "text_column"))
    with _open_splits(context, commit, column) as splits:
        yield _select_text(repo, _split_of(repo, splits, split), column)


def empty_split(context: StepContext) -> UserError:
    repo, split = context.settings["repo"], context.settings["split"]
    return UserError(f"the split '{split}' of the dataset '{repo}' is empty. Name another.")


def text_writer(path: Path, column: str) -> Any:
    schema = pyarrow.schema([(column, pyarrow.large_string())])
    return pyarrow.parquet.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_statistics=False
    )


def download_task(context: StepContext) -> dict[str, Any]:
    """A subset's `split`, or else all. The files keep the dataset's label names, for the reader."""
    commit, rows = pinned_commit(context, "dataset"), {}
    folder = context.folder / Path(context.settings.get("subset") or "").name
    folder.mkdir(exist_ok=True)
    with _open_splits(context, commit) as splits:
        if wanted := context.settings.get("split"):
            splits = {wanted: _split_of(context.settings["repo"], splits, wanted)}
        for split, stream in splits.items():
            if batches := list(stream.with_format("arrow").iter(BATCH_ROWS)):
                table = pyarrow.concat_tables(batches).combine_chunks()
                if stream.features:
                    table = table.replace_schema_metadata(stream.features.arrow_schema.metadata)
                pyarrow.parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")
                rows[str(split)] = table.num_rows
    return {"repo": context.settings["repo"], "revision": commit, "rows": rows}


@contextmanager
def _open_splits(
    context: StepContext, commit: str, column: str | None = None
) -> Iterator[dict[str, Any]]:
    """With `column`, the streams may be read only once that column alone is selected."""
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
            if isinstance(builder, Parquet):
                builder._generate_tables = ParquetReader(builder, BATCH_ROWS, column)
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


def _split_of(repo: str, splits: dict[str, Any], split: str) -> Any:
    if split not in splits:
        raise UserError(f"the dataset '{repo}' has no split '{split}'. {_choices(split, splits)}")
    return splits[split]


def _choices(given: str, valid: Any) -> str:
    hint = suggest(given, valid)
    return hint if hint.startswith("Choose") else f"{hint} It has: {name_some(list(valid), 40)}."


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
    first, size = next(batches), 0
    with text_writer(path, first.column_names[0]) as writer:
        for batch in chain([first], batches):
            room = max_documents - progress.documents if max_documents else None
            texts = batch.column(0)[:room].cast(pyarrow.large_string()).fill_null("")
            writer.write_table(pyarrow.table([texts.combine_chunks()], schema=writer.schema))
            size += texts.nbytes
            progress.batches_of_shard += 1
            progress.documents += len(texts)
            if size >= PART_BYTES or progress.documents == max_documents:
                return
