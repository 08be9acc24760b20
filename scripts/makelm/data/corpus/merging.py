"""A piece's files of token ids, and merging them into shards without exact duplicates."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from makelm.data.corpus.documents import batched
from makelm.data.corpus.encoding import Encoder
from makelm.data.corpus.reader import Piece
from makelm.data.megatron import MegatronWriter, write_megatron
from makelm.errors import UserError
from makelm.files import atomic

DROP_REASONS = ("empty", "too_many_words", "invalid_unicode", "duplicate")
# `high` and `low` are the halves of a 128-bit hash of the text.
_DOCUMENT = np.dtype([("high", ">u8"), ("low", ">u8"), ("tokens", "<i8"), ("bytes", "<i8")])
_ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("position", "<i8")])
_FAN_OUT_BITS = 4
SHARD_TOKENS = 1 << 30
_MAX_SORTED_HASHES = 1 << 18

Sink = Callable[[NDArray[Any], NDArray[Any]], None]
"""Takes token ids end to end, and the length of each document."""


@dataclass(frozen=True)
class TokenizedBatch:
    documents: NDArray[Any]
    tokens: NDArray[Any]
    dropped: Counter[str]


def write_piece(path: Path, piece: Piece, encoder: Encoder) -> None:
    dropped: Counter[str] = Counter()
    texts = piece.documents(dropped)
    with atomic(path) as temporary, temporary.open("wb") as file:

        def write(documents: NDArray[Any], tokens: NDArray[Any]) -> None:
            counts = [len(documents), tokens.nbytes, *(dropped[name] for name in DROP_REASONS)]
            file.writelines([np.array(counts, "<i8").data, documents.tobytes(), tokens.data])
            dropped.clear()

        for batch in batched(texts, encoder.batch_characters):
            tokens, lengths = encoder.encode(batch)
            dropped["empty"] += int((lengths == 0).sum())
            write(_describe(batch, lengths)[lengths > 0], tokens)
        write(np.empty(0, _DOCUMENT), np.empty(0, encoder.dtype))


def read_batches(
    paths: Iterable[Path], dtype: np.dtype[Any] | None = None
) -> Iterator[TokenizedBatch]:
    """The batches of pieces, in order. Without `dtype` their tokens are passed over."""
    for path in paths:
        with path.open("rb") as file:
            while header := file.read(8 * (2 + len(DROP_REASONS))):
                count, token_bytes, *dropped = np.frombuffer(header, "<i8").tolist()
                documents = np.frombuffer(file.read(count * _DOCUMENT.itemsize), _DOCUMENT, count)
                if dtype is None:
                    file.seek(token_bytes, 1)
                tokens = np.frombuffer(b"" if dtype is None else file.read(token_bytes), dtype)
                yield TokenizedBatch(
                    documents, tokens, Counter(dict(zip(DROP_REASONS, dropped, strict=True)))
                )


def _describe(texts: list[str], lengths: NDArray[np.int64]) -> NDArray[Any]:
    digests, sizes = [], []
    for content in map(str.encode, texts):
        digests.append(xxhash.xxh3_128_digest(content))
        sizes.append(len(content))
    documents = np.empty(len(texts), _DOCUMENT)
    documents["high"], documents["low"] = np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2).T
    documents["tokens"], documents["bytes"] = lengths, sizes
    return documents


def flag_duplicates(
    batches: Iterable[NDArray[Any]], flags: IO[bytes], scratch: Path, max_entries: int
) -> None:
    """Write a byte for each document to `flags`: 1 if an earlier one has its hash, else 0."""
    with tempfile.TemporaryFile(dir=scratch) as entries:
        count = 0
        for documents in batches:
            block = np.empty(len(documents), _ENTRY)
            block["high"], block["low"] = documents["high"], documents["low"]
            block["position"] = np.arange(count, count + len(block))
            entries.write(block.tobytes())
            count += len(block)
        flags.truncate(count)
        for positions in _repeats(entries, scratch, max_entries, shift=0):
            for position in np.sort(positions).tolist():
                flags.seek(position)
                flags.write(b"\1")
    flags.seek(0)


def _repeats(entries: IO[bytes], scratch: Path, limit: int, shift: int) -> Iterator[NDArray[Any]]:
    """The positions of the repeats in a file. One that is too large is divided by hash first."""
    fits = entries.seek(0, 2) <= limit * _ENTRY.itemsize
    entries.seek(0)
    buckets: dict[int, IO[bytes]] = {}
    try:
        while content := entries.read(limit * _ENTRY.itemsize):
            block = np.frombuffer(content, _ENTRY)
            block = block[np.lexsort((block["position"], block["low"], block["high"]))]
            repeated = np.zeros(len(block), bool)
            repeated[1:] = block[["high", "low"]][1:] == block[["high", "low"]][:-1]
            yield block["position"][repeated]
            if fits:
                return
            # Only first copies go on, so that even a file of one document shrinks.
            block = block[~repeated]
            half = block["low" if shift < 64 else "high"]
            numbers = (half >> np.uint64(shift % 64)) % (1 << _FAN_OUT_BITS)
            for number in np.unique(numbers).tolist():
                if number not in buckets:
                    buckets[number] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
                buckets[number].write(block[numbers == number].tobytes())
        for bucket in buckets.values():
            yield from _repeats(bucket, scratch, limit, shift + _FAN_OUT_BITS)
    finally:
        for bucket in buckets.values():
            bucket.close()


@dataclass(frozen=True)
class Merge:
    name: str
    """What messages call the corpus."""
    pieces: Sequence[Path]
    dtype: np.dtype[Any]
    end_id: int | None
    """Appended to each document."""
    deduplicate: bool
    holdout_fraction: float = 0.0

    def write(self, sinks: Mapping[str, Sink], scratch: Path, memory_mb: int) -> dict[str, Any]:
        """Send each document to the sink of its split, and return the counts."""
        threshold = self._holdout_threshold()
        counts = {name: Counter(documents=0, tokens=0, bytes=0) for name in sinks}
        dropped = Counter(dict.fromkeys(DROP_REASONS, 0))
        with tempfile.TemporaryFile(dir=scratch) as flags:
            if self.deduplicate:
                described = (batch.documents for batch in read_batches(self.pieces))
                flag_duplicates(described, flags, scratch, min(_MAX_SORTED_HASHES, memory_mb << 10))
            for batch in read_batches(self.pieces, self.dtype):
                documents = batch.documents
                kept = np.ones(len(documents), bool)
                if self.deduplicate:
                    kept = ~np.frombuffer(flags.read(len(documents)), bool)
                dropped.update(batch.dropped, duplicate=int((~kept).sum()))
                held_out = documents["high"] < np.uint64(threshold)
                for name, sink in sinks.items():
                    chosen = kept & (held_out == (name == "validation"))
                    tokens, lengths = self._select(batch.tokens, documents["tokens"], chosen)
                    sink(tokens, lengths)
                    size = int(documents["bytes"][chosen].sum())
                    counts[name].update(documents=len(lengths), tokens=len(tokens), bytes=size)
        return {**{name: dict(split) for name, split in counts.items()}, "dropped": dict(dropped)}

    def _select(
        self, tokens: NDArray[Any], lengths: NDArray[Any], chosen: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        if not chosen.all():
            tokens, lengths = tokens[np.repeat(chosen, lengths)], lengths[chosen]
        if self.end_id is None:
            return tokens, lengths
        return np.insert(tokens, np.cumsum(lengths), self.end_id), lengths + 1

    def _holdout_threshold(self) -> int:
        """Documents with a lower hash are held out. It moves so that no split is left empty."""
        lowest, highest = 2**64, -1
        dropped: Counter[str] = Counter()
        for batch in read_batches(self.pieces):
            dropped += batch.dropped
            if len(batch.documents):
                lowest = min(lowest, int(batch.documents["high"].min()))
                highest = max(highest, int(batch.documents["high"].max()))
        if highest < 0:
            reasons = ", ".join(f"{count} {name}" for name, count in dropped.items())
            raise UserError(
                f"{self.name} yields no document{f' (dropped: {reasons})' if dropped else ''}. "
                "Check the files, and the settings text_column, documents and max_words."
            )
        if not self.holdout_fraction:
            return 0
        if lowest == highest:
            raise UserError(
                f"{self.name} has only one distinct document, so none can be held out. "
                "If each line is a document, set 'documents: lines'; or else add text."
            )
        return min(max(int(self.holdout_fraction * 2**64), lowest + 1), highest)


class ShardWriter(ExitStack):
    """Writes `NAME-00000`, `NAME-00001` and so on. A shard ends with the document that fills it."""

    def __init__(self, folder: Path, name: str, dtype: np.dtype[Any]) -> None:
        super().__init__()
        self._stem, self._dtype = folder / name, dtype
        self._writer: MegatronWriter | None = None
        self._num_shards = 0

    def add(self, tokens: NDArray[Any], lengths: NDArray[Any]) -> None:
        while len(lengths):
            if self._writer is None or self._writer.num_tokens >= SHARD_TOKENS:
                self.close()
                prefix = Path(f"{self._stem}-{self._num_shards:05d}")
                self._writer = self.enter_context(write_megatron(prefix, self._dtype))
                self._num_shards += 1
            ends = np.cumsum(lengths)
            last = min(
                int(ends.searchsorted(SHARD_TOKENS - self._writer.num_tokens)), len(ends) - 1
            )
            self._writer.add(tokens[: ends[last]], lengths[: last + 1])
            tokens, lengths = tokens[ends[last] :], lengths[last + 1 :]
