"""Finds repeated documents in bounded memory, by sorting their hashes on disk."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("position", "<i8")])
_FAN_OUT_BITS = 4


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
