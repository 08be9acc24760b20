import json
from pathlib import Path

import pytest
from support.instructions import NI_SAMPLES, write_jsonl

from makelm.benchmarks.ni.instances import Task, items_of, read_tasks
from makelm.benchmarks.ni.scores import gpt2_tokens, is_official, read_predictions
from makelm.benchmarks.ni.tasks import read_task_list, task_files
from makelm.cli.main import main
from makelm.errors import UserError
from makelm.metrics.text import any_script_tokens, english_tokens, means, score_answers

SPLIT = NI_SAMPLES / "splits" / "default" / "test_tasks.txt"
ITEMS = items_of(read_tasks(task_files(NI_SAMPLES / "tasks", read_task_list(SPLIT)), first=100))
RIGHT = [{"id": one["id"], "prediction": one["output"][-1]} for _, one in ITEMS]


def scores(prediction, *references, tokens=english_tokens):
    return list(means(score_answers([prediction], [references], tokens), [0]).values())


def test_the_definitions():
    assert scores("The cats running!", "the cat runs fast") == [0, 85.7143, 85.7143]
    assert scores(" It's  O.K. ", "its ok")[0] == 100
    assert scores("the cat", "cat")[0] == 0
    assert scores("", "cat") == [0, 0, 0]
    # Each metric takes its own best reference.
    assert scores("a b c", "c b a", "a b x") == [0, 100, 66.6667]


def test_other_scripts_count_where_they_should(model_folder):
    assert scores("你好", "你好") == [100, 0, 0]
    assert scores("你好", "你好", tokens=gpt2_tokens(Path(model_folder("gpt2")))) == [100] * 3
    assert any_script_tokens("Cats, café_X 你好 नमस्ते") == ["cat", "café", "x", "你", "好", "नमस्ते"]
    text = "It's 3.5 running_dogs -- OK?"
    assert any_script_tokens(text) == english_tokens(text)


def score_file(tmp_path, capsys, lines, code=0):
    path = write_jsonl(tmp_path / "predictions.jsonl", lines)
    where = ["--tasks", str(NI_SAMPLES), "--split", str(SPLIT), "--predictions", str(path)]
    assert main(["score", "ni", *where]) == code
    printed = capsys.readouterr()
    return printed.err if code else json.loads(printed.out)


def test_predictions_are_matched_by_id_not_by_order(tmp_path, capsys, caplog):
    lines = [
        {"id": "other", "prediction": "x"},
        *reversed(RIGHT[1:]),
        RIGHT[0] | {"prediction": ""},
    ]
    printed = score_file(tmp_path, capsys, lines)
    assert (printed["examples"], printed["exact_match"]) == (60, 98.3333)
    assert printed["rougeL_for_grammar_error_correction"] == 95
    assert printed["rouge1_for_task9008_sample_keyword_tagging"] == 100
    assert "not scored: other" in caplog.text


def test_old_files_without_ids_and_with_old_names(tmp_path, capsys):
    lines = [
        {
            "Task": f"{task.name[:8]}_old",
            "Instance": {"output": one["output"]},
            "Prediction": one["output"][0],
        }
        for task, one in reversed(ITEMS)
    ]
    assert score_file(tmp_path, capsys, lines)["exact_match"] == 100


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (RIGHT[2:], "no prediction for 2 of 60 instances: task9006-1, task9006-2"),
        ([*RIGHT, RIGHT[0]], "repeats the id task9006-1 (line 61)"),
        (
            [RIGHT[0], {"id": "task9006-2", "prediction": None}],
            "line 2: it needs an 'id' and a text",
        ),
    ],
)
def test_nothing_is_averaged_away(tmp_path, capsys, lines, message):
    assert message in score_file(tmp_path, capsys, lines, code=2)


def test_predictions_from_a_spreadsheet(tmp_path):
    path = tmp_path / "predictions.csv"
    path.write_text("My run\n\nID; Prediction\ntask9006-2 ; a, b\n task9006-1;\n")
    assert read_predictions(path, ITEMS[:2]) == ["", "a, b"]
    for text, message in {
        "task9006-1,a\ntask9006-2,b": "has no header",
        "id,prediction\ntask9006-1,a\ntask9006-2,b,c": "line 3: it has more cells",
        "id,Prediction,prediction\ntask9006-1,a,b": "line 2: it has 'prediction' twice",
        "id,prediction\ntask9006-1,a\n,b": "line 3: it needs an 'id'",
        "id,prediction\ntask9006-1,a\ntask9006-02,b": "not in the split: task9006-02",
    }.items():
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            read_predictions(path, ITEMS[:2])


def test_only_the_whole_test_set_is_official(shared):
    lines = (
        (shared / "data/natural-instructions/eval/test_references.jsonl").read_bytes().splitlines()
    )
    tasks = {}
    for name in (json.loads(line)["task_id"] for line in lines):
        tasks.setdefault(name, Task(name, {}, [])).instances.append({})
    whole = list(tasks.values())
    assert is_official("default", whole)
    assert not is_official("xlingual", whole) and not is_official("default", whole[1:])
    whole[0].instances.pop()
    assert not is_official("default", whole)


@pytest.mark.parametrize(
    ("track", "baseline"),
    [
        ("default", "copy_demo"),
        pytest.param("default", "copy_input", marks=pytest.mark.slow),
        pytest.param("xlingual", "copy_demo", marks=pytest.mark.slow),
        pytest.param("xlingual", "copy_input", marks=pytest.mark.slow),
    ],
)
def test_baselines_equal_the_official_scorer(shared, capsys, track, baseline):
    root = shared / "data" / "natural-instructions"
    where = ["--tasks", str(root / "tasks"), "--split", f"{root}/splits/{track}/test_tasks.txt"]
    assert main(["score", "ni", *where, "--track", track, "--baseline", baseline]) == 0
    printed = json.loads(capsys.readouterr().out)
    expected = json.loads((shared / "expected" / "ni.json").read_text())[track]
    assert printed["examples"] == expected["instances"]
    assert {name: printed[name] for name in expected[baseline]} == expected[baseline]
