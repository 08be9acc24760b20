"""The submission has the leaderboard's 11 files, or is not written."""

import zipfile

import pytest

from makelm.benchmarks.glue.submission import write_submission
from makelm.benchmarks.glue.tasks import ALL_TASKS
from makelm.errors import UserError

EXPECTED = {
    "CoLA.tsv": (1063, "1", "0"),
    "SST-2.tsv": (1821, "1", "0"),
    "MRPC.tsv": (1725, "1", "0"),
    "STS-B.tsv": (1379, "5.000", "0.000"),
    "QQP.tsv": (390965, "1", "0"),
    "MNLI-m.tsv": (9796, "neutral", "entailment"),
    "MNLI-mm.tsv": (9847, "contradiction", "entailment"),
    "QNLI.tsv": (5463, "not_entailment", "entailment"),
    "RTE.tsv": (3000, "not_entailment", "entailment"),
    "WNLI.tsv": (146, "1", "0"),
    "AX.tsv": (1104, "neutral", "entailment"),
}


@pytest.fixture
def predictions():
    values = {
        (task.name, split): [1] + [0] * (task.official_rows[split] - 1)
        for task in ALL_TASKS.values()
        for split in task.test_splits
    }
    values["stsb", "test"][:3] = [5.3, -0.2, 2.71828]
    values["mnli", "test_mismatched"][0] = 2
    return values


def test_each_file_has_its_rows_and_its_spelling_of_labels(tmp_path, predictions):
    write_submission(tmp_path / "a.zip", predictions)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        files = {name: archive.read(name).decode().splitlines() for name in archive.namelist()}
        assert {entry.date_time for entry in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}
    assert {name: (len(lines) - 1, lines[:3]) for name, lines in files.items()} == {
        name: (rows, ["index\tprediction", f"0\t{first}", f"1\t{second}"])
        for name, (rows, first, second) in EXPECTED.items()
    }
    assert files["STS-B.tsv"][3] == "2\t2.718"


def test_an_incomplete_submission_is_not_written_and_every_gap_is_named(tmp_path, predictions):
    del predictions["ax", "test"]
    predictions["rte", "test"].pop()
    predictions["stsb", "test"][0] = float("nan")
    message = r"STS-B.tsv .* not numbers; RTE.tsv .* 2999 rows instead of 3000; AX.tsv is missing"
    with pytest.raises(UserError, match=message):
        write_submission(tmp_path / "a.zip", predictions)
    assert not list(tmp_path.iterdir())
