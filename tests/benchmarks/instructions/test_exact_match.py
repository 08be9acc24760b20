from unittest import mock

import pytest
from support.instructions import scored_sft, write_jsonl
from support.older_release import corrected
from support.studies import Project

from makelm.benchmarks.sft.exact_match import comparable
from makelm.metrics.text import any_script_tokens, score_answers

DIFFERENT = [
    ("-40", "40"),
    ("0.75", "075"),
    ("1/8", "18"),
    (">=", "<="),
    ("C++", "C#"),
    ("7%", "$7"),
    ("", "."),
]
SAME = [
    ("Paris", " paris. "),
    ("a  b\n", "A b"),
    ("café", "cafe\u0301"),
    ("東京。", "東京"),
    ("-1", "-1."),
]


def scores(prediction, reference, *plain):
    values = score_answers([prediction], [[reference]], any_script_tokens, *plain)
    return {name: value for name, (value,) in values.items()}


@pytest.mark.parametrize("pair", DIFFERENT)
def test_signs_digits_and_symbols_count_but_not_for_ni(pair):
    assert scores(*pair, comparable)["exact_match"] == 0
    assert scores(*pair)["exact_match"] == 100


@pytest.mark.parametrize("pair", SAME)
def test_case_spaces_and_a_closing_stop_do_not(pair):
    assert scores(*pair, comparable)["exact_match"] == 100


@pytest.mark.parametrize(
    ("right", "half"),
    [
        ("नमस्ते दुनिया", "नमस्ते दुनिय"),
        ("Привет, мир", "привет дом"),
        ("東京", "東北"),
        ("안녕 세상", "안녕 세계"),
    ],
)
def test_rouge_reads_other_scripts(right, half):
    assert scores(right, right)["rougeL"] == 100
    assert scores(half, right)["rougeL"] == scores(half, right)["rouge1"] == 50


def test_only_a_flattered_score_is_redone(tmp_path, model_folder):
    entries = {}
    for name, completion in (("negative", "-40"), ("positive", "40")):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": "Degrees?", "completion": completion}])
        entries[name] = scored_sft(
            models=[model_folder("gpt2")], dataset=None, validation=f"{name}.jsonl"
        )
    project = Project(tmp_path, evaluate=entries)
    with (
        mock.patch("makelm.training.instructions.answering.generate_answers", return_value=["40"]),
        mock.patch("makelm.benchmarks.sft.scores.comparable", lambda text: text.strip("-")),
    ):
        project.run()
    assert corrected(project) == {("negative", "sft_score")}
    assert {step.kind.name for step in project.run()} - {"sft_rows"} == {"sft_score", "report"}
    assert [float(row["value"]) for row in project.rows(metric="exact_match")] == [0, 100]
