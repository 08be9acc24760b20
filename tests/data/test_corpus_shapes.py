"""Corpora of awkward shapes give the shards of the clean one, or a message with the hint."""

import json

import pytest
from support.corpora import sample_texts, trained_tokenizer
from support.step_contexts import attempt_context

from makelm.data.corpus.shards import merge_shards
from makelm.errors import UserError

TEXTS = sample_texts(5)
CLEAN = {"a.txt": "\n\n".join(TEXTS)}
SHAPES = {
    "an empty first document": ({"0.txt": "", "a.txt": "\n\n \n\n" + CLEAN["a.txt"]}, {}),
    "a file for each line": ({f"{n}.txt": text for n, text in enumerate(TEXTS)}, {}),
    "five lines": ({"a.txt": "\n".join(TEXTS)}, {"documents": "lines"}),
    "another column": (
        {"a.jsonl": "\n".join(json.dumps({"text": "no", "body": text}) for text in ["", *TEXTS])},
        {"text_column": "body"},
    ),
    "nested, with strays": (
        {
            "mes données/été 1.txt": "\n\n".join(TEXTS[:2]),
            "mes données/ü/2.txt": "\n\n".join(TEXTS[2:]),
            "mes données/README.md": "About this corpus.",
            "Thumbs.db": "\0",
        },
        {},
    ),
}


@pytest.fixture(scope="module")
def shards_of(tmp_path_factory):
    tokenizer = trained_tokenizer(tmp_path_factory.mktemp("tokenizer"), "wordpiece")

    def shards_of(files, **settings):
        folder = tmp_path_factory.mktemp("shape")
        for name, text in files.items():
            (folder / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "corpus" / name).write_text(text, encoding="utf-8")
        inputs = {"corpus": folder / "corpus", "tokenizer": tokenizer}
        context = attempt_context(folder, {"holdout_fraction": 0.2, **settings}, inputs)
        merge_shards(context)
        paths = [path for path in context.folder.iterdir() if path.suffix in (".bin", ".idx")]
        assert len(paths) == 4
        return {path.name: path.read_bytes() for path in paths}

    return shards_of


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shards_are_those_of_the_clean_file(shards_of, shape):
    files, settings = SHAPES[shape]
    assert shards_of(files, **settings) == shards_of(CLEAN)


def test_five_lines_taken_for_one_document_name_the_cure(shards_of):
    with pytest.raises(UserError, match="set 'documents: lines'"):
        shards_of({"a.txt": "\n".join(TEXTS)})


def test_one_enormous_line_equals_the_same_text_wrapped(shards_of):
    lines = sample_texts(2000) * 10
    one_line, wrapped = (f"{space.join(lines)}\n\n{CLEAN['a.txt']}" for space in " \n")
    shards = shards_of({"a.txt": one_line})
    assert shards == shards_of({"a.txt": wrapped})
    assert sum(map(len, shards.values())) > 2 * len(one_line.split())
