"""Task names, the search for a task's files, and the matching of labels by name."""

import pytest

from makelm.benchmarks.glue.tasks import (
    ALL_TASKS,
    TASKS,
    find_task_files,
    match_labels,
    require_task_files,
    task_name,
)
from makelm.errors import UserError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, task):
    files = find_task_files(root, ALL_TASKS[task])
    return {split: str(path.relative_to(root)) for split, path in files.items()}


def test_tasks_are_known_by_their_usual_spellings():
    spellings = ["SST-2", "sts_b", "CoLA", "diagnostic", "AX", "sst5"]
    assert list(map(task_name, spellings)) == ["sst2", "stsb", "cola", "ax", "ax", None]


@pytest.mark.parametrize(
    ("task", "split", "name"),
    [
        ("sst2", "validation", "SST-2/dev.tsv"),
        ("sst2", "validation", "glue_data/sst-2/Dev.TSV"),
        ("sst2", "train", "train.csv"),
        ("sst2", "train", "top/train.jsonl"),
        ("mrpc", "validation", "mrpc/validation-00000-of-00001.parquet"),
        ("mnli", "validation_mismatched", "MNLI/dev_mismatched.tsv"),
        ("mnli", "test_matched", "mnli/test_matched-00000-of-00001.parquet"),
        ("ax", "test", "diagnostic/diagnostic.tsv"),
        ("ax", "test", "ax/test-00000-of-00001.parquet"),
    ],
)
def test_a_split_is_found_in_each_layout(tmp_path, task, split, name):
    touch(tmp_path, name, "__MACOSX/x", "README.md")
    assert found(tmp_path, task) == {split: name}


def test_no_other_file_is_taken_for_a_tasks_own(tmp_path):
    touch(tmp_path, "a/MRPC/dev_ids.tsv", "a/MRPC/._train.tsv", "a/MRPC/test.tsv", "b/test.tsv")
    assert found(tmp_path / "a", "mrpc") == {"test": "MRPC/test.tsv"}
    assert found(tmp_path / "a", "rte") == found(tmp_path / "a/MRPC", "rte") == {}
    assert found(tmp_path / "b", "ax") == found(tmp_path / "absent", "rte") == {}


def test_one_part_of_a_split_is_never_taken_for_all_of_it(tmp_path):
    touch(tmp_path, "qqp/train-00000-of-00002.parquet", "qqp/train-00001-of-00002.parquet")
    with pytest.raises(UserError, match="one of 2 parts"):
        found(tmp_path, "qqp")


def test_a_folder_that_lacks_a_split_is_refused_with_what_it_has(tmp_path):
    touch(tmp_path, "RTE/train.tsv", "CoLA/dev.tsv")
    require_task_files(tmp_path, "rte", ["train"])
    with pytest.raises(UserError, match=r"no validation file for RTE. Add RTE/dev.tsv.*CoLA, RTE"):
        require_task_files(tmp_path, "rte", ["train", "validation"])


@pytest.mark.parametrize(
    ("task", "model_labels", "ids"),
    [
        ("sst2", ["POSITIVE", "neg"], [1, 0]),
        ("mrpc", ["paraphrase", "Not paraphrase"], [1, 0]),
        ("cola", ["grammatical", "ungrammatical"], [1, 0]),
        ("mnli", ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"], [2, 1, 0]),
        ("rte", ["non-entailment", "entailment"], [1, 0]),
        ("rte", ["contradiction", "neutral", "entailment"], [1, 1, 0]),
        ("wnli", ["contradiction", "neutral", "entailment"], [0, 0, 1]),
        ("sst2", ["LABEL_0", "LABEL_1"], None),
        ("mnli", ["0", "1", "2"], None),
    ],
)
def test_a_tuned_models_labels_are_matched_by_name(task, model_labels, ids):
    assert match_labels(TASKS[task].labels, model_labels) == ids


def test_own_labels_that_differ_only_in_signs_stay_apart():
    assert match_labels(["-1", "1"], ["1", "-1"]) == [1, 0]
    assert match_labels(["C", "C++"], ["c++", "c"]) == [1, 0]
    assert match_labels(["1", "0"], ["0", "1"]) == [1, 0]


@pytest.mark.parametrize(
    ("task", "model_labels"),
    [
        ("mrpc", ["NEGATIVE", "POSITIVE"]),
        ("sst2", ["negative", "neutral", "positive"]),
        ("mnli", ["entailment", "not_entailment"]),
        ("rte", ["neutral", "contradiction"]),
    ],
)
def test_labels_that_do_not_fit_are_refused(task, model_labels):
    with pytest.raises(UserError, match=model_labels[0]):
        match_labels(TASKS[task].labels, model_labels)
