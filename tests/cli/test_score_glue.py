"""`makelm score glue` joins predictions to gold labels by index."""

import json

import pytest

from makelm.cli.main import main

MRPC = "sentence1\tsentence2\tlabel\na\tb\t1\nc\td\t1\ne\tf\t0\ng\th\t0\n"
HEADER = "index\tprediction\n"


@pytest.fixture
def score(tmp_path, capsys):
    def score(task, gold, predictions):
        (tmp_path / "gold.tsv").write_text(gold)
        (tmp_path / "guess.tsv").write_text(predictions)
        files = ["--gold", str(tmp_path / "gold.tsv"), "--predictions", str(tmp_path / "guess.tsv")]
        status = main(["score", "glue", "--task", task, *files])
        output = capsys.readouterr()
        assert status == (0 if output.out else 2)
        return json.loads(output.out) if output.out else output.err

    return score


@pytest.mark.parametrize(
    "predictions",
    [
        HEADER + "0\t1\n1\t1\n2\t1\n3\t0\n",
        HEADER + "3\tnot_equivalent\n0\tequivalent\n2\tequivalent\n1\tequivalent\n",
        "Prediction,Index\r\n1,0\r\n1,1\r\n1,2\r\n0,3\r\n",
        "0\t1\n1\t1\n2\t1\n3\t0",
    ],
)
def test_the_order_and_spelling_of_predictions_do_not_count(score, predictions):
    assert score("MRPC", MRPC, predictions) == {"f1": 80.0, "accuracy": 75.0, "examples": 4}


def test_scores_are_taken_as_given_without_clipping(score):
    gold = "sentence1\tsentence2\tscore\na\tb\t0\nc\td\t2.5\ne\tf\t5\n"
    result = score("STS-B", gold, HEADER + "0\t-1,000\n1\t3,000\n2\t7,000\n")
    assert result == pytest.approx({"pearson": 100, "spearmanr": 100, "examples": 3})


def test_gold_rows_are_known_by_their_own_index_or_else_their_position(score):
    shuffled = "index\tsentence\tlabel\n1\ta\t1\n0\tb\t0\n"
    assert score("sst2", shuffled, HEADER + "0\t0\n1\t1\n")["accuracy"] == 100
    sampled = "sentence\tlabel\tidx\na\t1\t9\nb\t0\t18\n"
    assert score("sst2", sampled, HEADER + "18\t0\n9\t1\n")["accuracy"] == 100
    assert score("sst2", sampled, HEADER + "0\t1\n1\t0\n")["accuracy"] == 100


@pytest.mark.parametrize(
    ("task", "gold", "predictions", "message"),
    [
        (
            "mrpc",
            MRPC,
            HEADER + "0\t1\n0\t1\n2\t1\n7\t1\n",
            "missing indices: 1, 3; repeated indices: 0; extra indices: 7",
        ),
        ("mrpc", MRPC, HEADER + "0\t1\n1\t0.7\n", "guess.tsv, line 3: '0.7' is not a label"),
        ("mrpc", MRPC, HEADER + "first\t1\n", "line 2: 'first' is no index"),
        ("mrpc", MRPC, "1\n1\n1\n0\n", "not in the submission format"),
        ("sst2", "index\tsentence\n0\ta\n", HEADER + "0\t1\n", "gold.tsv has no labels"),
        ("mrcp", MRPC, HEADER, "Did you mean 'mrpc'?"),
    ],
)
def test_what_cannot_be_scored_is_named(score, task, gold, predictions, message):
    assert message in score(task, gold, predictions)
