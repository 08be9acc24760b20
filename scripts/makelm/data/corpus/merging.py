"""Joins tokenized pieces in corpus order, without duplicates, into training and held-out data."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from makelm.data.corpus.duplicates import flag_duplicates
from makelm.data.corpus.piece_files import DROP_REASONS, read_batches
from makelm.data.megatron import MegatronWriter, write_megatron
from makelm.errors import UserError

SHARD_TOKENS = 1 << 30
_MAX_SORTED_HASHES = 1 << 18

Sink = Callable[[NDArray[Any], NDArray[Any]], None]
"""Takes token ids end to end, and the length of each document."""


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
