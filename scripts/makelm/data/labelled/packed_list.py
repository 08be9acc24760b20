"""Holds the rows of a large file, which as Python objects would take ten times its size."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar, overload

import zstandard

T = TypeVar("T")

_BATCH_ITEMS = 64


class PackedList(Sequence[T]):
    """Its items are compressed. It is quick to go through in order, and slow to jump about in."""

    def __init__(self, items: Iterable[T]) -> None:
        self._batches: list[bytes] = []
        self._length = 0
        self._open: tuple[int, list[T]] = (-1, [])
        source, compressor = iter(items), zstandard.ZstdCompressor(level=1)
        while batch := list(islice(source, _BATCH_ITEMS)):
            # Copied, since the compressor's result keeps the room of the worst case.
            self._batches.append(bytes(memoryview(compressor.compress(pickle.dumps(batch)))))
            self._length += len(batch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(map(_unpack, self._batches))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PackedList) and list(self) == list(other)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "PackedList[T]": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return PackedList(islice(self, *index.indices(self._length)))
        number, offset = divmod(range(self._length)[index], _BATCH_ITEMS)
        if number != self._open[0]:
            self._open = number, _unpack(self._batches[number])
        return self._open[1][offset]


def _unpack(batch: bytes) -> Any:
    return pickle.loads(zstandard.decompress(batch))
