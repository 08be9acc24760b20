"""Our `.bin`/`.idx` files against megatron-core's own reader and writer.

The package is installed into a temporary folder, beside the torch that is there.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.gpt import tiny_gpt
from support.studies import Project
from transformers import AutoTokenizer

from makelm.data.megatron import MegatronReader, write_megatron

pytestmark = pytest.mark.slow

DOCUMENTS = [[[1, 2, 3], [4, 5]], [[6]], [[7, 8], [9], [10, 11, 12]]]


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron-core")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", folder, "megatron-core==0.16.1"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        from megatron.core.datasets import indexed_dataset

        yield indexed_dataset


def write_theirs(megatron, prefix, documents, dtype):
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_we_read_what_it_writes(megatron, tmp_path, dtype):
    reader = MegatronReader(write_theirs(megatron, tmp_path / "a", DOCUMENTS, dtype))
    reader.check(13)
    assert (reader.dtype, reader.lengths.tolist()) == (dtype, [3, 2, 1, 2, 1, 3])
    documents = [reader.document(index).tolist() for index in range(reader.num_documents)]
    assert documents == [[1, 2, 3, 4, 5], [6], [7, 8, 9, 10, 11, 12]]


@pytest.mark.parametrize(("dtype", "largest"), [(np.uint16, 65499), (np.int32, 250000)])
def test_we_write_the_same_bytes(megatron, tmp_path, dtype, largest):
    sequences = [[0, 1, largest], [5], [6, 7]]
    write_theirs(megatron, tmp_path / "theirs", [[sequence] for sequence in sequences], dtype)
    with write_megatron(tmp_path / "ours", dtype) as writer:
        for sequence in sequences:
            writer.add(np.array(sequence))
    for suffix in ("bin", "idx"):
        ours, theirs = (tmp_path / f"{name}.{suffix}" for name in ("ours", "theirs"))
        assert ours.read_bytes() == theirs.read_bytes()


def test_it_reads_a_studys_shards_and_a_study_trains_on_its_copy(megatron, tmp_path):
    project = Project(tmp_path, pretrain={"gpt": tiny_gpt(split=[9, 1])})
    project.run()
    (index,) = project.workdir.glob("store/preprocess/*/train-00000.idx")
    dataset = megatron.IndexedDataset(str(index.with_suffix("")))
    documents = [[dataset[number].tolist()] for number in range(len(dataset))]
    tokenizer = AutoTokenizer.from_pretrained(project.model("gpt"))
    texts = project.corpus.read_text().strip().split("\n\n")
    assert [tokenizer.decode(ids) for (ids,) in documents] == [f"{text}</s>" for text in texts]
    assert dataset.document_indices.tolist() == list(range(201))

    gpt = tiny_gpt(split=[9, 1], tokenizer=str(project.model("gpt")))
    prefix = write_theirs(megatron, tmp_path / "copy", documents, np.uint16)
    datasets = {"text": {"megatron": str(prefix)}}
    second = Project(tmp_path / "second", datasets=datasets, pretrain={"gpt": gpt})
    second.run()
    assert second.rows()[0]["value"] == project.rows()[0]["value"]
