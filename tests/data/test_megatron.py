import pickle
import struct
from itertools import accumulate, chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from makelm.data.megatron import MegatronReader, token_dtype, write_megatron
from makelm.data.token_stream import TokenStream, shard_prefixes
from makelm.errors import UserError

SEQUENCES = st.lists(st.lists(st.integers(0, 65535), max_size=6), max_size=6)


def write(prefix, sequences, dtype="<u2"):
    with write_megatron(prefix, dtype) as writer:
        for sequence in sequences:
            writer.add(np.array(sequence, np.int64))
    return prefix


def index_bytes(code, item_size, lengths, document_starts):
    starts = [item_size * start for start in accumulate(lengths[:-1], initial=0)]
    count, bounds = len(lengths), len(document_starts)
    numbers = [1, code, count, bounds, *lengths, *starts, *document_starts]
    return b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{count}i{count}q{bounds}q", *numbers)


def test_the_files_are_laid_out_as_megatron_has_them(tmp_path):
    write(tmp_path / "a.v1", [[1, 2, 3], [4, 5]])
    assert (tmp_path / "a.v1.bin").read_bytes() == struct.pack("<5H", 1, 2, 3, 4, 5)
    index = (tmp_path / "a.v1.idx").read_bytes()
    assert len(index) == 82
    assert index == index_bytes(8, 2, [3, 2], [0, 1, 2])
    assert (token_dtype(65499), token_dtype(65500)) == (np.uint16, np.int32)


def test_a_document_may_hold_several_sequences(tmp_path):
    (tmp_path / "a.bin").write_bytes(struct.pack("<6i", 70000, 1, 2, 3, 4, 5))
    (tmp_path / "a.idx").write_bytes(index_bytes(4, 4, [1, 2, 3], [0, 2, 3]))
    reader = MegatronReader(tmp_path / "a")
    assert (reader.num_sequences, reader.num_documents) == (3, 2)
    assert [reader.document(n).tolist() for n in range(2)] == [[70000, 1, 2], [3, 4, 5]]
    assert not reader.tokens.flags.writeable
    reader.check(70001)
    with pytest.raises(UserError, match=r"a\.bin: token 0 has id 70000"):
        reader.check(70000)


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.lists(SEQUENCES, max_size=3), st.sampled_from(["<u2", "<i4"]), st.data())
def test_what_is_written_is_read_back(tmp_path_factory, shards, dtype, data):
    folder = tmp_path_factory.mktemp("shards")
    for number, sequences in enumerate(shards):
        reader = MegatronReader(write(folder / f"train-{number:05d}", sequences, dtype))
        reader.check(65536)
        assert [reader.sequence(n).tolist() for n in range(reader.num_sequences)] == sequences
    tokens = list(chain.from_iterable(chain.from_iterable(shards)))
    stream = pickle.loads(pickle.dumps(TokenStream(shard_prefixes(folder, "train"))))
    assert stream.num_tokens == len(tokens)
    start = data.draw(st.integers(0, len(tokens)))
    length = data.draw(st.integers(0, len(tokens) - start))
    assert stream.read(start, length).tolist() == tokens[start : start + length]
    with pytest.raises(IndexError):
        stream.read(start, len(tokens) - start + 1)


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
def test_a_file_cut_off_anywhere_is_refused_by_name(tmp_path, name):
    prefix = write(tmp_path / "a", [[1, 2, 3], [4, 5]])
    content = (tmp_path / name).read_bytes()
    for size in range(len(content)):
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(UserError, match=f"{name}.* cut off"):
            MegatronReader(prefix)


def test_a_failed_write_leaves_the_older_pair(tmp_path):
    prefix = write(tmp_path / "a", [[1, 2]])
    with pytest.raises(KeyError), write_megatron(prefix, "<u2") as writer:
        writer.add(np.array([7]))
        raise KeyError
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx"]
    assert MegatronReader(prefix).tokens.tolist() == [1, 2]
