"""Megatron's indexed dataset: token ids end to end in `PREFIX.bin`, indexed by `PREFIX.idx`."""

import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from makelm.errors import UserError
from makelm.files import atomic

_MAGIC = b"MMIDIDX\0\0"
# Magic, version, token type, number of sequences, number of documents + 1.
_HEADER = struct.Struct("<9sQBQQ")
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK_ITEMS = 1 << 20


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    """The type that Megatron picks for the ids of a vocabulary."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def pair_paths(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class MegatronWriter:
    """Appends sequences, each a document of its own. Made by `write_megatron`."""

    def __init__(self, tokens_file: IO[bytes], lengths_file: IO[bytes], dtype: DTypeLike) -> None:
        self._tokens_file = tokens_file
        self._lengths_file = lengths_file
        self.dtype = np.dtype(dtype)
        self.num_sequences = 0
        self.num_tokens = 0

    def add(self, tokens: NDArray[Any], lengths: NDArray[Any] | None = None) -> None:
        """Append `tokens` as one sequence, or as several of the given lengths."""
        lengths = np.array([len(tokens)]) if lengths is None else lengths
        stored = np.ascontiguousarray(tokens, self.dtype)
        assert lengths.sum() == len(tokens)
        assert stored is tokens or np.array_equal(stored, tokens), "ids don't fit the token type"
        self._tokens_file.write(stored.data)
        self._lengths_file.write(lengths.astype("<i4").tobytes())
        self.num_sequences += len(lengths)
        self.num_tokens += len(tokens)

    def _write_index(self, file: IO[bytes]) -> None:
        code = next(code for code, name in _TOKEN_TYPES.items() if self.dtype == name)
        file.write(_HEADER.pack(_MAGIC, 1, code, self.num_sequences, self.num_sequences + 1))
        for lengths in self._length_blocks():
            file.write(lengths.tobytes())
        start = 0
        for lengths in self._length_blocks():
            sizes = lengths.astype("<i8") * self.dtype.itemsize
            file.write((start + np.cumsum(sizes) - sizes).tobytes())
            start += int(sizes.sum())
        for first in range(0, self.num_sequences + 1, _BLOCK_ITEMS):
            end = min(first + _BLOCK_ITEMS, self.num_sequences + 1)
            file.write(np.arange(first, end, dtype="<i8").tobytes())

    def _length_blocks(self) -> Iterator[NDArray[Any]]:
        self._lengths_file.seek(0)
        while block := self._lengths_file.read(4 * _BLOCK_ITEMS):
            yield np.frombuffer(block, "<i4")


@contextmanager
def write_megatron(prefix: Path, dtype: DTypeLike) -> Iterator[MegatronWriter]:
    """Write a pair in constant memory. It appears only if the block succeeds."""
    bin_path, idx_path = pair_paths(prefix)
    with (
        atomic(idx_path) as new_idx,
        atomic(bin_path) as new_bin,
        new_idx.open("wb") as index_file,
        new_bin.open("wb") as tokens_file,
        tempfile.TemporaryFile(dir=bin_path.parent) as lengths_file,
    ):
        writer = MegatronWriter(tokens_file, lengths_file, dtype)
        yield writer
        writer._write_index(index_file)
        index_file.flush()
        tokens_file.flush()
        # A kill between the two renames must not pair new tokens with an older index.
        idx_path.unlink(missing_ok=True)


class MegatronReader:
    """A memory-mapped pair. Opening it takes constant time, and it is never written to."""

    def __init__(self, prefix: Path) -> None:
        self.bin_path, self.idx_path = pair_paths(prefix)
        for path in (self.bin_path, self.idx_path):
            if not path.is_file():
                raise UserError(f"{path} is missing. Give the pair's prefix, without .bin or .idx.")
        self.dtype, count, bounds = self._read_header()
        self.lengths = _map(self.idx_path, "<i4", _HEADER.size, count)
        """The number of tokens in each sequence."""
        self._byte_starts = _map(self.idx_path, "<i8", _HEADER.size + 4 * count, count)
        self.document_starts = _map(self.idx_path, "<i8", _HEADER.size + 12 * count, bounds)
        """The first sequence of each document, closed by the number of sequences."""
        self.num_sequences, self.num_documents = count, bounds - 1
        if self.document_starts[0] != 0 or self.document_starts[-1] != count:
            raise self._damaged("its documents don't cover its sequences")
        self.num_tokens = self.token_start(count - 1) + int(self.lengths[-1]) if count else 0
        due, size = self.num_tokens * self.dtype.itemsize, self.bin_path.stat().st_size
        if size != due:
            fault = "is cut off" if size < due else "doesn't belong to its index"
            raise UserError(
                f"{self.bin_path} {fault}: it has {size:,} bytes, and {self.idx_path.name} "
                f"describes {due:,}. Copy or build the pair again."
            )
        self.tokens = _map(self.bin_path, self.dtype, 0, self.num_tokens)
        """All ids, end to end."""

    def token_start(self, sequence: int) -> int:
        """Where a sequence starts in `tokens`. One past the last sequence gives the end."""
        if sequence == self.num_sequences:
            return self.num_tokens
        return int(self._byte_starts[sequence]) // self.dtype.itemsize

    def sequence(self, index: int) -> NDArray[Any]:
        start = int(self._byte_starts[index]) // self.dtype.itemsize
        return self.tokens[start : start + int(self.lengths[index])]

    def document(self, index: int) -> NDArray[Any]:
        """The ids of all of a document's sequences."""
        index = range(self.num_documents)[index]
        first, end = self.document_starts[index : index + 2]
        return self.tokens[self.token_start(int(first)) : self.token_start(int(end))]

    def check(self, vocab_size: int) -> None:
        """Read both files through, and refuse a broken index or an id outside the vocabulary."""
        for first in range(0, self.num_sequences, _BLOCK_ITEMS):
            lengths = self.lengths[first : first + _BLOCK_ITEMS].astype(np.int64)
            starts = self._byte_starts[first : first + _BLOCK_ITEMS + 1]
            ends = (starts[: len(lengths)] + lengths * self.dtype.itemsize)[: len(starts) - 1]
            if self._byte_starts[0] or lengths.min() < 0 or (ends != starts[1:]).any():
                raise self._damaged("its sequences don't lie end to end")
        for first in range(0, self.num_documents, _BLOCK_ITEMS):
            if (np.diff(self.document_starts[first : first + _BLOCK_ITEMS + 1]) < 0).any():
                raise self._damaged("its documents are out of order")
        for first in range(0, self.num_tokens, _BLOCK_ITEMS):
            block = np.fromfile(
                self.bin_path, self.dtype, _BLOCK_ITEMS, offset=first * self.dtype.itemsize
            )
            if block.min() < 0 or int(block.max()) >= vocab_size:
                at = int(np.argmax((block < 0) | (block.astype(np.int64) >= vocab_size)))
                raise UserError(
                    f"{self.bin_path}: token {first + at:,} has id {block[at]}, outside the "
                    f"vocabulary of {vocab_size:,}. Use the tokenizer that made this file."
                )

    def _read_header(self) -> tuple[np.dtype[Any], int, int]:
        with self.idx_path.open("rb") as file:
            header = file.read(_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise UserError(
                f"{self.idx_path} is not a Megatron index of the 'mmap' kind. "
                "Build it with --dataset-impl mmap, or with makelm tokenize."
            )
        if len(header) < _HEADER.size:
            raise self._damaged("it is cut off within its header")
        _, version, code, count, bounds = _HEADER.unpack(header)
        if version != 1 or code not in _TOKEN_TYPES or bounds < 1:
            raise self._damaged(f"its header (version {version}, type {code}) is not for token ids")
        due, size = _HEADER.size + 12 * count + 8 * bounds, self.idx_path.stat().st_size
        if size < due:
            raise self._damaged(f"it is cut off after {size:,} of {due:,} bytes")
        return np.dtype(_TOKEN_TYPES[code]), count, bounds

    def _damaged(self, fault: str) -> UserError:
        return UserError(f"{self.idx_path} is damaged: {fault}. Copy or build the pair again.")


def _map(path: Path, dtype: DTypeLike, offset: int, count: int) -> NDArray[Any]:
    if not count:
        return np.empty(0, dtype)
    # A plain array over the same pages: slicing the memmap subclass is several times slower.
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,)))
