"""A user's own task: columns and labels are inferred only where one reading is possible."""

import json

import pytest
from support.hub_server import parquet_bytes
from support.step_contexts import attempt_context

from makelm.benchmarks.glue.examples import Examples, load_examples
from makelm.benchmarks.glue.prepare import prepare_task
from makelm.errors import UserError

ROWS = "It is fine.,ham\nBuy it now!,spam\nSee you soon.,ham\nWin big today!,Spam\n"
TEXTS = ["It is fine.", "Buy it now!", "See you soon.", "Win big today!"]


def labelled(*labels):
    return "".join(json.dumps({"text": "a", "label": label}) + "\n" for label in labels)


@pytest.fixture
def prepare(tmp_path):
    def prepare(validation, train=None, test=None, **custom):
        paths = {}
        for split, content in {"test": test, "validation": validation, "train": train}.items():
            if content is not None:
                paths[split] = tmp_path / split
                paths[split].write_bytes(content.encode() if isinstance(content, str) else content)
        unset = dict.fromkeys(["text_columns", "label_column", "labels"])
        settings = {"custom": {"kind": "classification", **unset, **custom}}
        context = attempt_context(tmp_path, settings, paths)
        result = prepare_task(context)
        assert not any(result["official"].values())
        return result["labels"], {name: load_examples(context.folder, name) for name in paths}

    return prepare


@pytest.mark.parametrize(
    ("content", "custom"),
    [
        ("text,label\n" + ROWS, {}),
        ("My mail\n\nMessage,Label\n" + ROWS, {}),
        ("body,kind\n" + ROWS, {"text_columns": ["Body"]}),
        ("body,kind\n" + ROWS, {"label_column": "kind"}),
        (ROWS, {}),
        ("id,body,kind\n" + "".join(f"{i},{r}" for i, r in enumerate(ROWS.splitlines(True))), {}),
        (parquet_bytes({"text": TEXTS, "label": [0, 1, 0, 1]}, ["ham", "spam"]), {}),
    ],
    ids=range(7),
)
def test_text_and_labels_are_found(prepare, content, custom):
    labels, splits = prepare(content, **custom)
    assert (labels, splits["validation"]) == (["ham", "spam"], Examples(TEXTS, None, [0, 1, 0, 1]))


def test_all_splits_share_the_ids_and_columns_of_train(prepare):
    train = "a,b,stars\nx,y,10\nx,z,2\ny,z,-1\n"
    labels, splits = prepare("stars,b,a\n10.0,q,p\n", train, "a,b\nr,s\n", text_columns=["a", "b"])
    assert labels == ["-1", "2", "10"]
    assert splits["validation"] == Examples(["p"], ["q"], [2])
    assert splits["test"] == Examples(["r"], ["s"], None)


def test_listed_labels_fix_the_ids_which_files_may_use(prepare):
    test = "text,label\nc,-1\n"
    labels, splits = prepare("text,label\na,0\nb,ham\n", test=test, labels=["spam", "ham"])
    assert (labels, splits["validation"].labels) == (["spam", "ham"], [0, 1])
    assert splits["test"].labels is None


@pytest.mark.parametrize(
    ("found", "is_listed", "warns"),
    [
        ([-1, 1], False, False),
        ([-2, -1, 0, 1, 2], False, False),
        ([-1, 0, 1], False, True),
        ([-1, 0, 1], True, False),
        ([-1, 0, 1, 2], True, False),
        (["[NEG]", "[POS]"], False, False),
    ],
)
def test_real_label_sets_are_kept_and_a_doubt_is_told(prepare, caplog, found, is_listed, warns):
    names = list(map(str, found))
    assert prepare(labelled(*found), labels=names if is_listed else None)[0] == names
    assert ("The label -1 is taken as a class" in caplog.text) == warns


def test_regression_reads_decimal_commas(prepare):
    labels, splits = prepare("review;price\nfine;1,250\ndull;-0,5\n", kind="regression")
    assert (labels, splits["validation"]) == (None, Examples(["fine", "dull"], None, [1.25, -0.5]))


@pytest.mark.parametrize(
    ("content", "custom", "message"),
    [
        ("title,body,label\na,b,x\nc,d,y\n", {}, "Set 'text_columns' to one or two of: title"),
        ("text,votes,stars\na,1,2\nb,3,4\n", {}, "Set 'label_column'"),
        ("text,label\n" + ROWS, {"label_column": "lable"}, "Did you mean 'label'"),
        ("text,label\nx,eggs\n", {"train": ROWS}, "line 2: 'eggs' is not a label"),
        ("text,label\na,0\n", {"labels": ["1", "2"]}, "line 2: '0' is not a label"),
        ("text,label\na,1\nb,0\nc,1\nd,0\ne,n/a\n", {}, "line 6: the labels mix names and numbers"),
        ("text,label\n" + "".join(f"a,{i}.5\n" for i in range(30)), {}, "kind: regression"),
        ("text,label\na,ham\nb,ham\nc,ham.\n", {}, "line 4: 'ham.' looks like a missing or"),
        ("text,label\na,ham\nb,#N/A\n", {}, "line 3: '#N/A' looks like a missing or"),
        ("text;score\na;1,234\nb;12\n", {"kind": "regression"}, "line 2: '1,234' may be"),
        ("text,score\na,1\nb,nan\n", {"kind": "regression"}, "line 3: 'nan' is not a number"),
        (labelled(0, 1, -1, 2), {}, r"line 3: beside 0 to 2, '-1' looks like .* \(1 of 4 rows"),
        (labelled(-100, 1, 2, 3), {}, "line 1: beside 1 to 3, '-100' looks like the mark"),
        (labelled("a", ["a", "b"]), {}, "line 2: 'label' holds .a, b., a list or an object"),
        (labelled({"id": 1}, {"id": 0}), {}, "line 1: 'label' holds .* a list or an object"),
        (parquet_bytes({"text": ["a", "b"], "label": [[0], [1]]}), {}, "row 1: .* a list or"),
        ("text,label\na,['x']\nb,['y']\n", {}, "line 2: 'label' holds .* a list or an object"),
        ("body,kind\n" + ROWS, {}, "line 1: 'body, kind' may be a header or an example"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_is_refused_with_the_cure(prepare, content, custom, message):
    with pytest.raises(UserError, match=message):
        prepare(content, **custom)
