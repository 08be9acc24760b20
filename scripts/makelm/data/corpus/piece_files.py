"""A tokenized piece on disk: batches of token ids, with what is known of each document."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from makelm.data.corpus.batching import batched
from makelm.data.corpus.documents import Reading, keep_usable
from makelm.data.corpus.encoder import Encoder
from makelm.data.corpus.pieces import Piece
from makelm.files import atomic

DROP_REASONS = ("empty", "too_many_words", "invalid_unicode", "duplicate")
# `high` and `low` are the halves of a 128-bit hash of the text.
_DOCUMENT = np.dtype([("high", ">u8"), ("low", ">u8"), ("tokens", "<i8"), ("bytes", "<i8")])


@dataclass(frozen=True)
class Batch:
    documents: NDArray[Any]
    tokens: NDArray[Any]
    dropped: Counter[str]


def write_piece(path: Path, piece: Piece, reading: Reading, encoder: Encoder) -> None:
    dropped: Counter[str] = Counter()
    texts = keep_usable(piece.documents(reading), reading, dropped)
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


def read_batches(paths: Iterable[Path], dtype: np.dtype[Any] | None = None) -> Iterator[Batch]:
    """The batches of pieces, in order. Without `dtype` their tokens are passed over."""
    for path in paths:
        with path.open("rb") as file:
            while header := file.read(8 * (2 + len(DROP_REASONS))):
                count, token_bytes, *dropped = np.frombuffer(header, "<i8").tolist()
                documents = np.frombuffer(file.read(count * _DOCUMENT.itemsize), _DOCUMENT, count)
                if dtype is None:
                    file.seek(token_bytes, 1)
                tokens = np.frombuffer(b"" if dtype is None else file.read(token_bytes), dtype)
                yield Batch(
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
