"""Fetches the first files of a hub corpus side by side, each into a Parquet file of its text.

A file's text doesn't depend on the limits. So a step takes what other steps of the workdir have
fetched, as hard links, and fetches only the rest.
"""

import logging
import math
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from makelm.config.datasets import NOMINAL_TOKEN_BYTES
from makelm.data.download import hub_dataset
from makelm.data.download.hub import pinned_commit
from makelm.errors import UserError
from makelm.files import atomic, link_or_copy, refresh
from makelm.locks import locked
from makelm.planning.content import checksum
from makelm.planning.sources import HUB_FILES
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.store.store import SCRATCH, Store

log = logging.getLogger(__name__)

FILES_AT_ONCE = 8
_CORPUS, _UNCUT = "files", "uncut"
"""A step's folders. The second has the whole of a file that a limit cuts, for later steps."""


@dataclass(frozen=True)
class _Size:
    documents: float = 0
    text_bytes: float = 0

    @classmethod
    def of(cls, path: Path) -> "_Size":
        about = pyarrow.parquet.read_metadata(path)
        return cls(about.num_rows, int(about.metadata[b"text_bytes"]))

    def __sub__(self, other: "_Size") -> "_Size":
        return _Size(self.documents - other.documents, self.text_bytes - other.text_bytes)

    @property
    def is_used_up(self) -> bool:
        return min(self.documents, self.text_bytes) <= 0


def download_files(context: StepContext) -> dict[str, Any]:
    settings, commit = context.settings, pinned_commit(context, "dataset")
    selection = [settings[name] for name in ("repo", "subset", "split", "text_column")]
    source = digest_of([HUB_FILES.version, commit, *selection])
    limit = _Size(settings["max_documents"] or math.inf, settings["max_bytes"] or math.inf)
    store = Store(context.workdir)

    def say() -> None:
        log.info("%s: waiting for another download of the same files", context.name)

    with (
        locked(store.root / "locks" / source, when_busy=say),
        hub_dataset.open_corpus(context, commit) as stream,
    ):
        count = min(stream.num_shards, settings["files"] or stream.num_shards)
        paths = [context.scratch / source / f"part-{index:07d}.parquet" for index in range(count)]
        files = _Files(stream, settings["text_column"], store, source)
        paths, is_at_limit = _fetch_enough(files, paths, limit)
    sizes = _keep_within(context.folder, paths, limit)
    documents = sum(size.documents for size in sizes)
    text_bytes = sum(size.text_bytes for size in sizes)
    if not documents and is_at_limit:
        raise UserError(f"the first document of '{context.name}' is over 'max_tokens'. Raise it.")
    if not documents:
        raise hub_dataset.empty_split(context)
    if not is_at_limit and count != settings["files"]:
        context.warn(
            f"'{settings['repo']}' has less than was asked for: {count:,} files, with about "
            f"{text_bytes / NOMINAL_TOKEN_BYTES:,.0f} tokens."
        )
    return {
        "repo": settings["repo"], "revision": commit, "source": source, "files": len(paths),
        "documents": documents, "text_bytes": text_bytes,
    }  # fmt: skip


class _Files:
    """Those of one source: a split's text column at a commit."""

    def __init__(self, stream: Any, column: str, store: Store, source: str) -> None:
        self._stream, self._column = stream, column
        self._store, self._source = store, source
        self._interrupted = threading.Event()

    def take_kept(self, paths: list[Path]) -> None:
        """Link to those that another step has, finished or not."""
        wanted = {path.name: path for path in paths}
        for kept, expected in self._kept():
            if (path := wanted.get(kept.name)) and not path.exists():
                with suppress(FileNotFoundError):  # Its step has ended, or was cleaned away.
                    if expected is None or checksum(kept) == expected:
                        with atomic(path) as temporary:
                            link_or_copy(kept, temporary)

    def _kept(self) -> Iterator[tuple[Path, str | None]]:
        """Each with its checksum, if that is recorded."""
        refresh(self._store.root / HUB_FILES.stage)
        for step in (one for one in self._store.stored() if one.stage == HUB_FILES.stage):
            folder, manifest = self._store.folder(step), None
            # In this order, since a step's scratch folder goes only after its manifest has come.
            with suppress(FileNotFoundError):
                for path in sorted(folder.glob(f"{SCRATCH}/*/{self._source}/part-*")):
                    yield path, None
            with suppress(UserError):
                manifest = self._store.manifest(step)
            if manifest and manifest.result.get("source") == self._source:
                # An uncut file sorts after its cut form, and so takes its place.
                whole = {Path(name).name: name for name in sorted(manifest.outputs)}
                for name in whole.values():
                    yield folder / name, manifest.outputs[name]["checksum"]

    def fetch(self, paths: dict[int, Path]) -> None:
        """If one fails, those under way are finished first, so that the next run has them."""
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            try:
                list(pool.map(self._fetch_one, paths, paths.values()))
            except KeyboardInterrupt:
                self._interrupted.set()
                raise

    def _fetch_one(self, index: int, path: Path) -> None:
        with atomic(path) as temporary:
            size = _write(temporary, self._column, self._texts(index))
        log.info("Downloaded file %d, with %s documents.", index + 1, f"{size.documents:,}")

    def _texts(self, index: int) -> Iterator[Any]:
        shard = self._stream.shard(self._stream.num_shards, index).with_format("arrow")
        for batch in shard.iter(hub_dataset.BATCH_ROWS):
            if self._interrupted.is_set():
                raise CancelledError
            yield batch.column(0).cast(pyarrow.large_string()).fill_null("").combine_chunks()


def _fetch_enough(files: _Files, paths: list[Path], left: _Size) -> tuple[list[Path], bool]:
    """As many of `paths` as it takes to reach the limit, and whether they do."""
    sizes: list[_Size] = []
    while len(sizes) < len(paths):
        needed = min(
            _files_to_fill(left.documents, [size.documents for size in sizes]),
            _files_to_fill(left.text_bytes, [size.text_bytes for size in sizes]),
            len(paths),
        )
        wanted = paths[len(sizes) :][: math.ceil(needed)]
        files.take_kept(wanted)
        files.fetch({n: path for n, path in enumerate(wanted, len(sizes)) if not path.exists()})
        for path in wanted:
            sizes.append(_Size.of(path))
            if (left := left - sizes[-1]).is_used_up:
                return paths[: len(sizes)], True
    return paths, False


def _files_to_fill(room: float, sizes: list[float]) -> float:
    """What a file holds shows only once it is fetched. Going by the largest so far seldom fetches
    one too many."""
    if room == math.inf:
        return room
    return room / max(sizes) if any(sizes) else 1


def _keep_within(folder: Path, paths: list[Path], left: _Size) -> list[_Size]:
    """Fill the step's folder, and return what each of its files holds."""
    sizes = []
    for path in paths:
        size, target = _Size.of(path), folder / _CORPUS / path.name
        if size.documents <= left.documents and size.text_bytes <= left.text_bytes:
            link_or_copy(path, target)
        else:
            link_or_copy(path, folder / _UNCUT / path.name)
            target.parent.mkdir(exist_ok=True)
            with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as whole:
                size = _write(target, whole.schema_arrow.names[0], _first_texts(whole, left))
        sizes.append(size)
        left -= size
    return sizes


def _first_texts(whole: Any, left: _Size) -> Iterator[Any]:
    for group in range(whole.num_row_groups):
        texts = whole.read_row_group(group, use_threads=False).column(0).combine_chunks()
        ends = np.cumsum(pyarrow.compute.binary_length(texts))
        count = int(min(left.documents, int(ends.searchsorted(left.text_bytes, "right"))))
        if count:
            yield texts[:count]
        if count < len(texts):
            return
        left -= _Size(count, int(ends[-1]))


def _write(path: Path, column: str, batches: Iterator[Any]) -> _Size:
    text_bytes = 0
    with hub_dataset.text_writer(path, column) as writer:
        for texts in filter(len, batches):
            writer.write_table(pyarrow.table([texts], schema=writer.schema))
            text_bytes += pyarrow.compute.sum(pyarrow.compute.binary_length(texts)).as_py()
        writer.add_key_value_metadata({"text_bytes": str(text_bytes)})
    return _Size.of(path)
