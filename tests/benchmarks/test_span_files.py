"""The files and the metrics of tagging and question answering, and multi-label files."""

import json
import random

import numpy as np
import pyarrow.parquet
import pytest
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import accuracy_score, f1_score

from makelm.benchmarks.glue.custom_files import CustomTask, read_custom_task
from makelm.benchmarks.qa.questions import read_questions
from makelm.benchmarks.qa.scores import answer_scores
from makelm.benchmarks.tagging.entities import entities
from makelm.benchmarks.tagging.sentences import Reader
from makelm.errors import UserError
from makelm.metrics.aggregates import compute_metrics

TAGGED = [(["#", "Ann", "Lee"], ["O", "B-PER", "I-PER"]), (["in", "Zürich"], ["O", "B-LOC"])]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def written(folder, content, name="file.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def tagged(path, **settings):
    return [(one["words"], one["tags"]) for one in Reader(**settings).read(path)]


def test_entities_are_seqevals_for_any_sequence_of_tags():
    tags = ["O", "O", "B", "I", *(f"{role}-{kind}" for role in "BIES" for kind in ("X", "Y-Z"))]
    draw = random.Random(0)
    for _ in range(5000):
        sentence = draw.choices(tags, k=draw.randint(1, 8))
        expected = {(kind.strip("_"), *ends) for kind, *ends in get_entities(sentence)}
        assert entities(sentence) == expected, sentence


def test_bilou_has_the_entities_of_its_iobes():
    assert entities(["U-X", "U-X", "B-X", "M-X", "L-X"]) == {("X", 0, 0), ("X", 1, 1), ("X", 2, 4)}


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("#\tO\nAnn\tB-PER\nLee\tI-PER\n\t\nin\tO\nZürich\tB-LOC", {}),
        ("\ufeff# O\r\nAnn B-PER\r\nLee  I-PER \r\n\r\n\r\nin O\r\nZürich B-LOC\r\n", {}),
        ("-DOCSTART- -X- O\n\n# x O\nAnn x B-PER\nLee x I-PER\n\nin x O\nZürich x B-LOC\n", {}),
        ("# id = 1\n1\t#\tO\t_\n2-3\tAnnLee\t_\t_\n2\tAnn\tB-PER\t_\n3\tLee\tI-PER\t_\n\n"
         "# id = 2\n1\tin\tO\t_\n2\tZürich\tB-LOC\t_\n", {"tag_column": "3"}),
        (lines(*({"tokens": words, "ner_tags": tags} for words, tags in TAGGED)), {}),
        (lines(*({"w": words, "tags": list(map(NAMES.index, tags))} for words, tags in TAGGED)),
         {"word_column": "w", "labels": NAMES}),
    ],
)  # fmt: skip
def test_each_form_gives_the_same_sentences(tmp_path, content, settings):
    assert tagged(written(tmp_path, content), **settings) == TAGGED


def test_conll_u_needs_its_tag_column_named(tmp_path):
    path = written(tmp_path, "1\tGo\tgo\tVERB\tVB\t_\t0\troot\t_\tSpaceAfter=No\n")
    assert tagged(path, level="word", tag_column="4") == [(["Go"], ["VERB"])]
    with pytest.raises(UserError, match=r"CoNLL-U.*Set 'tag_column' to 4"):
        tagged(path, level="word")


def test_the_hubs_parquet_names_its_own_tag_ids(tmp_path):
    import datasets

    rows = [{"tokens": words, "ner_tags": list(map(NAMES.index, tags))} for words, tags in TAGGED]
    tags = datasets.List(datasets.ClassLabel(names=NAMES))
    datasets.Dataset.from_list(rows).cast_column("ner_tags", tags).to_parquet(tmp_path / "rows")
    assert tagged(tmp_path / "rows") == TAGGED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\nb\nc\tO\n", "line 2: it has 1 columns where 2"),
        ("a O\nNew York B-LOC\nc O\n", "line 2: it has 3 columns"),
        ("a\tO\n\nb\tNOUN\n", "line 3: 'NOUN' is no tag.*level: word"),
        ("a,O\nb,B-PER\n", "line 1: there is one column"),
        ("\n\n", "has no rows"),
        (lines({"tokens": ["a"], "tags": ["O"]}, {"tokens": ["a", "b"], "tags": ["O"]}),
         "line 2: it has 2 words and 1 tags"),
        (lines(*[{"tokens": ["a"], "tags": [0]}] * 2), "line 1: '0' is no tag.*under 'labels'"),
        (lines(*[{"tokens": "a b", "tags": "O O"}] * 2), "line 1: words and tags must be lists"),
        (lines(*[{"tokens": ["a"], "pos": ["O"]}] * 2), "Set 'tag_column' to one of: tokens, pos"),
    ],
)  # fmt: skip
def test_a_broken_sentence_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        tagged(written(tmp_path, content))


@pytest.mark.parametrize(
    ("prediction", "answers", "is_v2", "expected"),
    [
        ("The  Denver-Broncos!", ["x", "denverbroncos"], False, (100, 100)),
        ("red red fox", ["a red hen", "dog"], False, (0, 40)),
        ("theatre", ["atre"], False, (0, 0)),
        ("“Rome”", ["Rome"], False, (0, 0)),  # Only ASCII's punctuation is removed.
        (".", ["the"], False, (100, 0)),
        (".", ["the"], True, (100, 100)),
        ("", ["the", "Rome"], True, (0, 0)),
        ("", [], True, (100, 100)),
        ("Rome", [], True, (0, 0)),
    ],
)
def test_answers_score_as_in_the_official_scripts(prediction, answers, is_v2, expected):
    assert answer_scores(prediction, answers, is_v2=is_v2) == pytest.approx(expected)


def squad(**changes):
    asked = [
        {"id": "a", "question": " Where?", "answers": [{"text": "Rome", "answer_start": 4}]},
        {"id": "b", "question": "Who?", "answers": [], "is_impossible": True} | changes,
    ]
    paragraphs = [{"context": " In Rome.", "qas": asked}]
    return json.dumps({"version": "v2.0", "data": [{"paragraphs": paragraphs}]}, indent=1)


def test_nested_json_and_the_hubs_rows_give_the_same_questions(tmp_path):
    rows = [
        {"id": id_, "question": question, "context": " In Rome.", "answers": answers}
        for id_, question, answers in (
            ("a", "Where?", {"text": ["Rome"], "answer_start": [4]}),
            ("b", "Who?", {"text": [], "answer_start": []}),
        )
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows")
    nested = read_questions(written(tmp_path, squad()))
    assert [(one["answers"], one["answer_starts"]) for one in nested] == [(["Rome"], [4]), ([], [])]
    assert nested == read_questions(tmp_path / "rows")
    assert nested == read_questions(written(tmp_path, lines(*rows)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": [{"text": "Rome", "answer_start": 3}]}, "has ' Rom'. Set 'answer_start' to 4"),
        ({"answers": [{"text": "Rome", "answer_start": -5}]}, "Set 'answer_start' to 4"),
        ({"answers": [{"text": "rome", "answer_start": 4}]}, "nowhere in the context"),
        ({"answers": [{"text": "Rome"}]}, "no whole number as 'answer_start'"),
        ({"is_impossible": False}, "is false, and it has no answer"),
        ({"answers": None}, "must give a start for each text"),
        ({"question": " "}, "'question' has no text"),
    ],
)
def test_a_broken_question_is_refused_with_its_line(tmp_path, changes, message):
    content = squad(**{"is_impossible": None} | changes)
    line = content[: content.index('"b"')].count("\n") + 1
    place = rf"line {line}, article 1, paragraph 1, question 2 \(id b\)"
    with pytest.raises(UserError, match=f"{place}: .*{message}"):
        read_questions(written(tmp_path, content))


def label_sets(folder, content, **settings):
    paths = {"train": written(folder, content)}
    labels, splits = read_custom_task(CustomTask("multi_label", **settings), paths)
    return labels, list(splits["train"].labels)


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        (lines(*({"text": "a b", "labels": own} for own in (["x", "y"], [], ["y"]))), None),
        (lines(*({"text": "a b", "labels": own} for own in ([0, 1], [], [1]))), ["x", "y"]),
        ('text,labels\na b,"y, x"\nc d,\ne f,y\n', None),
        ("text\tlabels\na b\tx|y\nc d\t\ne f\tY\n", ["x", "y"]),
        ("text,labels\na b,\"['x', 'y']\"\nc d,[]\ne f,['y']\n", None),
        ("id,y,text,x\n1,1,a b,1\n2,0,c d,0\n3,1,e f,0\n", ["x", "y"]),
    ],
)
def test_each_form_gives_the_same_label_sets(tmp_path, content, labels):
    expected = (["x", "y"], [[True, True], [False, False], [False, True]])
    assert label_sets(tmp_path, content, labels=labels) == expected


@pytest.mark.parametrize(
    ("second", "message"),
    [(["z"], "'z' is not a label"), (None, "holds null"), ([1, 1], "a 0 or 1 for each class")],
)
def test_a_broken_label_set_is_refused_with_its_line(tmp_path, second, message):
    content = lines({"text": "a", "labels": ["x"]}, {"text": "b", "labels": second})
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        label_sets(tmp_path, content, labels=["x", "y"])


def test_multi_label_metrics_are_scikit_learns():
    gold, predicted = np.random.default_rng(0).random((2, 50, 4)) < [0.5, 0.3, 0.1, 0]
    expected = {
        "micro_f1": 100 * f1_score(gold, predicted, average="micro"),
        "label_macro_f1": 100 * f1_score(gold, predicted, average="macro", zero_division=0),
        "subset_accuracy": 100 * accuracy_score(gold, predicted),
    }
    assert compute_metrics(list(expected), gold, predicted) == pytest.approx(expected)
