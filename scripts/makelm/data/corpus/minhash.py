"""Removes near-copies in three passes, each shared out among jobs.

1. Each document gets a MinHash signature, of which a 64-bit hash of each band is kept.
2. Documents that agree in a band are joined into clusters.
3. The corpus is written again with only the first document of each cluster.

A pair whose sets of word 5-grams have Jaccard similarity s agrees in some band with probability
1 - (1 - s^8)^14.
"""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from makelm.data.corpus.cleaning import Cleaning, Placed, Tally, missing_of_job, require_versions
from makelm.data.corpus.reader import Corpus
from makelm.files import atomic, link_or_copy
from makelm.store.context import StepContext

# The defaults of datatrove's MinhashConfig, as used for FineWeb (Penedo et al., 2024).
NGRAM_WORDS, BANDS, HASHES_PER_BAND, _SEED = 5, 14, 8, 1
_DOCUMENTS_PER_RANGE = 1 << 21
_FIRSTS = "is_first.npy"
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")

Positions = NDArray[np.int64]


class Signer:
    def __init__(self) -> None:
        from datatrove.utils.text import PUNCTUATION, TextNormConfig, simplify_text
        from rensa import RMinHash

        self._sketch = RMinHash
        fast_rules = TextNormConfig(
            norm_whitespace=False, remove_punctuation=False, norm_unicode_diacritics=False
        )
        slow_rules = TextNormConfig(lowercase=False, norm_numbers=False, norm_whitespace=False)
        self._begin = partial(simplify_text, config=fast_rules)
        # Between two letters, since it would trim white space.
        self._finish = lru_cache(1 << 14)(lambda run: simplify_text(f"x{run}x", slow_rules)[1:-1])
        marks = "".join(filter(str.isascii, PUNCTUATION)).encode()
        self._without_marks = bytes.maketrans(marks, b" " * len(marks))

    def words(self, text: str) -> list[str]:
        """Normalised as by datatrove, whose slow rules see only what isn't ASCII."""
        text = self._begin(text).encode().translate(self._without_marks).decode()
        if not text.isascii():
            text = _NOT_ASCII.sub(lambda run: self._finish(run[0]), text)
        return text.split()

    def bands(self, text: str) -> list[int]:
        words = self.words(text)
        if len(words) < NGRAM_WORDS:  # It has no 5-gram, and matches only its exact copies.
            return [xxhash.xxh3_64_intdigest(text.encode())] * BANDS
        shifted = (words[start:] for start in range(NGRAM_WORDS))
        sketch = self._sketch(BANDS * HASHES_PER_BAND, _SEED)
        sketch.update(list(map(" ".join, zip(*shifted, strict=False))))
        bands = np.array(sketch.digest(), "<u4").reshape(BANDS, HASHES_PER_BAND)
        return [xxhash.xxh3_64_intdigest(band.tobytes()) for band in bands]


def _save(path: Path, array: NDArray[Any]) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.save(file, array)


def _sign(context: StepContext) -> tuple[list[Path], int]:
    """A piece's file has, for each band, its hashes in order and the documents that they are of."""
    corpus = Corpus.of_step(context)
    paths = corpus.piece_paths(context.scratch, ".npy")
    if missing := missing_of_job(context, paths):
        require_versions(context)
        signer = Signer()
    for index in missing:
        rows = map(signer.bands, corpus.pieces[index].documents())
        hashes = np.fromiter(rows, np.dtype(("<u8", BANDS))).T
        header = {"descr": "<u8", "fortran_order": False, "shape": (BANDS, 2, hashes.shape[1])}
        with atomic(paths[index]) as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for column in hashes:  # A band at a time takes a third of the memory.
                order = column.argsort(kind="stable")
                file.writelines([column[order].tobytes(), order.astype("<u8").tobytes()])
    return paths, len(missing)


def sign_pieces(context: StepContext) -> dict[str, Any]:
    return {"pieces": _sign(context)[1]}


def _signature_file(folder: Path, piece: int) -> Path:
    return folder / f"signatures-{piece:07d}.npy"


def merge_signatures(context: StepContext) -> dict[str, Any]:
    paths, _ = _sign(context)
    for index, path in enumerate(paths):
        link_or_copy(path, _signature_file(context.folder, index))
    return {"documents": [np.load(path, mmap_mode="r").shape[2] for path in paths]}


def _match(context: StepContext) -> tuple[list[Path], int]:
    """Each band is cut into ranges of hashes that fit in memory. A range's file has its pairs."""
    counts = context.input_results["signatures"]["documents"]
    num_ranges = max(1, math.ceil(sum(counts) / _DOCUMENTS_PER_RANGE))
    paths = [context.scratch / f"pairs-{num_ranges}-{n}.npy" for n in range(BANDS * num_ranges)]
    missing = missing_of_job(context, paths)
    for index in missing:
        band, number = divmod(index, num_ranges)
        lowest = np.uint64((number << 64) // num_ranges)
        highest = np.uint64(((number + 1) << 64) // num_ranges - 1)
        hashes, positions = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        for piece, first in enumerate([0, *accumulate(counts)][:-1]):
            path = _signature_file(context.paths["signatures"], piece)
            own, documents = np.load(path, mmap_mode="r")[band]
            within = slice(own.searchsorted(lowest), own.searchsorted(highest, "right"))
            hashes.append(np.array(own[within]))
            positions.append(first + documents[within].astype(np.int64))
        _save(paths[index], _pairs(np.concatenate(hashes), np.concatenate(positions)))
    return paths, len(missing)


def _pairs(hashes: NDArray[np.uint64], positions: Positions) -> Positions:
    """Each document with one other of the same hash, so that all such are connected."""
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    pairs = np.stack([positions[firsts][groups], positions])
    return pairs[:, pairs[0] != pairs[1]]


def match_bands(context: StepContext) -> dict[str, Any]:
    return {"ranges": _match(context)[1]}


def firsts_of_clusters(count: int, batches: Iterable[Positions]) -> NDArray[np.bool_]:
    """Union-find, on a whole batch of pairs at once. A cluster's root is its first document."""
    parents = np.arange(count, dtype=np.min_scalar_type(count))
    is_first = np.ones(count, np.bool_)

    def roots(nodes: NDArray[Any]) -> NDArray[Any]:
        while ((above := parents[nodes]) != (further := parents[above])).any():
            parents[nodes] = further
        return np.asarray(above)

    for pairs in batches:
        while pairs.size:
            pairs = np.sort(roots(pairs), axis=0)
            pairs = pairs[:, pairs[0] != pairs[1]]
            np.minimum.at(parents, pairs[1], pairs[0])
            is_first[pairs[1]] = False
    return is_first


def merge_clusters(context: StepContext) -> dict[str, Any]:
    paths, _ = _match(context)
    counts = context.input_results["signatures"]["documents"]
    _save(context.folder / _FIRSTS, firsts_of_clusters(sum(counts), map(np.load, paths)))
    return {"documents": counts}


def _deduplicate(context: StepContext) -> tuple[Cleaning, dict[str, Any]]:
    cleaning = Cleaning(context, "minhash")
    starts = [0, *accumulate(context.input_results["clusters"]["documents"])]
    is_first = np.load(context.paths["clusters"] / _FIRSTS, mmap_mode="r")
    if len(starts) - 1 != len(cleaning.corpus.pieces):
        raise RuntimeError("the corpus is not cut into the pieces that were signed")

    def keep(piece: int, documents: Iterable[Placed], tally: Tally) -> Iterator[Placed]:
        flags = is_first[starts[piece] : starts[piece + 1]].tolist()
        for (position, text), stays in zip(documents, flags, strict=True):
            if stays:
                tally.keep(text)
                yield position, text
            else:
                tally.drop(text, "near_copy")

    return cleaning, cleaning.clean(keep)


def deduplicate_pieces(context: StepContext) -> dict[str, Any]:
    return _deduplicate(context)[1]


def merge_deduplicated(context: StepContext) -> dict[str, Any]:
    return _deduplicate(context)[0].merge()
