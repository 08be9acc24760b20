import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from support.gpt import tiny_gpt
from support.instructions import DATASETS, NI_SAMPLES, read_jsonl, results_of, scored_ni, tiny_ni
from support.interruptions import run_with_a_break, weight_files
from support.loopback import FileServer
from support.studies import Project, tiny_bert

from makelm.benchmarks.ni import download as ni_tasks
from makelm.benchmarks.ni.inputs import OFFICIAL_COMMIT
from makelm.cli.main import main
from makelm.errors import UserError
from makelm.store.execute import Executor
from makelm.training.instructions import answering

TRAIN, TEST = (
    (NI_SAMPLES / "splits" / "default" / f"{split}_tasks.txt").read_text().split()
    for split in ("train", "test")
)


def project_of(folder, datasets=DATASETS, **sections):
    folder.mkdir(exist_ok=True)
    return Project(folder, datasets=datasets, **sections)


def kinds(steps):
    return sorted(step.kind.name for step in steps if step.kind.stage != "report")


@pytest.fixture(scope="module")
def study(tmp_path_factory, model_folder):
    t5, shown = model_folder("t5"), {"num_pos_examples": 1}
    project = project_of(
        tmp_path_factory.mktemp("ni"),
        pretrain={"gpt": tiny_gpt(steps=1)},
        finetune={
            "tk": tiny_ni(
                models=[t5],
                encoding=shown,
                validation_tasks=TRAIN[:1],
                grid={"learning_rate": [1e-6, 1e-2]},
            ),
            "own": tiny_ni(models=["gpt"], encoding={"tk_instruct": True}, max_source_length=48),
        },
        evaluate={"plain": scored_ni(models=[t5, "copy_input", "copy_demo"], encoding=shown)},
    )
    project.run()
    return project


def test_scores_come_in_total_by_category_and_by_task(study):
    rows = study.rows(model="copy_input", metric="rougeL")
    values = {row["task"]: float(row["value"]) for row in rows}
    assert {row["examples"] for row in rows} == {"6", "2"}
    # Stemming hides the missing s; a keyword is one of six words; no input holds yes or no.
    assert [values[task] for task in TEST] == [100.0, 0.0, 28.5714]
    assert values["category:keyword_tagging"] == 28.5714
    assert values["all"] == 42.8571


def test_a_grid_selects_by_the_loss_on_tasks_set_aside(study):
    losses = study.rows(entry="tk", split="validation", metric="loss")
    assert min(losses, key=lambda row: float(row["value"]))["selected"] == "True"
    assert [row["learning_rate"] for row in losses if row["selected"] == "True"] == ["0.01"]
    assert json.loads((study.model("tk") / "tuning.json").read_text())["ni_tasks"] == TRAIN[1:]
    assert len(read_jsonl(study.workdir / "results/predictions/tk.predictions.jsonl")) == 6


def test_tuning_gives_the_loss_that_stored_results_have(study):
    """If this fails on purpose, raise the version of the kind `ni_trial`."""
    (row,) = study.rows(entry="tk", split="validation", metric="loss", selected=True)
    assert float(row["value"]) == pytest.approx(6.4619, abs=1e-3)


def test_every_model_is_scored_on_the_same_instances(study):
    totals = [
        score["fingerprint"]
        for result in results_of(study, "ni_score").values()
        for score in result["scores"]
        if (score["task"], score["metric"]) == ("all", "rougeL")
    ]
    assert len(totals) == 6 and len(set(totals)) == 1


def test_cut_prompts_are_counted_beneath_the_table(study):
    table = (study.workdir / "results" / "own.md").read_text().replace("\\", "")
    assert "6 of 6 scored prompts lost their end to max_source_length 48" in table
    assert "12 of 12 examples lost the end" in table
    assert "lost" not in (study.workdir / "results" / "plain.md").read_text()


@pytest.mark.parametrize("name", ["predictions", "predicted_examples"])
def test_the_written_predictions_score_the_same(study, name, capsys):
    folder = study.workdir / "results" / "predictions"
    where = [
        "--tasks",
        NI_SAMPLES / "tasks",
        "--split",
        NI_SAMPLES / "splits/default/test_tasks.txt",
    ]
    given = ["--predictions", folder / f"plain-copy_demo.{name}.jsonl"]
    assert main(["score", "ni", *map(str, where + given), "--max-eval-instances-per-task=2"]) == 0
    printed = json.loads(capsys.readouterr().out)
    printed["samples"] = printed.pop("examples")
    stored = json.loads((folder / "plain-copy_demo.metrics.json").read_text())
    assert {f"predict_{metric}": value for metric, value in printed.items()} == stored


def test_other_test_instances_repeat_no_tuning(study):
    changed = Project(study.folder, **json.loads(json.dumps(study.study)))
    changed.study["finetune"]["own"]["max_eval_instances_per_task"] = 3
    assert kinds(changed.plan().todo.values()) == ["ni_answers", "ni_instances", "ni_score"]


def test_a_resumed_tuning_equals_an_unbroken_one(tmp_path, model_folder):
    entry = tiny_ni(
        models=[model_folder("t5")],
        encoding={"tk_instruct": True},
        checkpoint_interval=1,
        method="lora",
        max_source_length=40,
    )
    whole, broken = (project_of(tmp_path / name, finetune={"tk": entry}) for name in "ab")
    whole.run()
    assert run_with_a_break(broken, after=2) == 1
    assert weight_files(broken.model("tk")) == weight_files(whole.model("tk"))
    assert results_of(broken, "ni_trial") == results_of(whole, "ni_trial")


def test_jobs_share_the_answering_and_nothing_is_answered_twice(tmp_path, model_folder):
    entry = scored_ni(models=[model_folder("llama")], max_eval_instances_per_task=3)
    whole, parted = (project_of(tmp_path / name, evaluate={"plain": entry}) for name in "ab")
    whole.run()
    plan, counting = parted.plan(), mock.Mock(wraps=answering.generate_answers)
    instances, answers, *_ = plan.todo.values()
    with mock.patch.multiple(answering, CHUNK_SIZE=2, generate_answers=counting):
        Executor(plan.store).run(instances)
        Executor(plan.store).run_part(answers, 1, 2)
        assert counting.call_count == 2
        parted.run()
    assert counting.call_count == 5
    name = "results/predictions/plain.predictions.jsonl"
    assert read_jsonl(parted.workdir / name) == read_jsonl(whole.workdir / name)


def test_a_model_is_not_scored_on_tasks_that_it_was_tuned_on(study, tmp_path):
    (tmp_path / "test_tasks.txt").write_text(TRAIN[1])
    entry = scored_ni(models=[str(study.model("tk"))], splits=str(tmp_path))
    with pytest.raises(UserError, match=f"was tuned on the test task {TRAIN[1]}"):
        project_of(tmp_path, evaluate={"seen": entry}).run()


def test_only_the_tasks_in_use_are_downloaded(tmp_path, monkeypatch):
    entry = scored_ni(models=["copy_input"], dataset=None, tasks=TEST[2])
    project = project_of(tmp_path, evaluate={"copy": entry})
    with FileServer() as server:
        for path in filter(Path.is_file, NI_SAMPLES.rglob("*")):
            server.files[f"/{OFFICIAL_COMMIT}/{path.relative_to(NI_SAMPLES)}"] = path.read_bytes()
        monkeypatch.setattr(ni_tasks, "REPOSITORY", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        project.run()
    fetched = [path.rpartition("/")[2] for _, path, _ in server.requests]
    assert fetched == ["train_tasks.txt", "test_tasks.txt", f"{TEST[2]}.json"]
    assert project.rows(task="all", metric="rougeL")[0]["value"] == "28.5714"


def test_dev_tasks_and_untidy_lists(tmp_path, model_folder):
    lists = shutil.copytree(NI_SAMPLES, tmp_path / "ni") / "splits" / "default"
    (lists / "test_tasks.txt").write_text(f"\n {TEST[0]} \r\n\r\n{TEST[1]}.json\n\n", "utf-8-sig")
    (lists / "dev_tasks.txt").write_text(TRAIN[0])
    entry = tiny_ni(models=[model_folder("t5")], early_stopping=True)
    steps = (
        project_of(tmp_path, {"ni": {"path": "ni"}}, finetune={"tk": entry}).plan().todo.values()
    )
    files = {
        step.settings["split"]: step.inputs["tasks"].files
        for step in steps
        if "tasks" in step.inputs
    }
    expected = {"train": TRAIN[1:], "validation": TRAIN[:1], "test": sorted(TEST[:2])}
    assert files == {
        split: tuple(f"{name}.json" for name in names) for split, names in expected.items()
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": TRAIN[:1]}, f"{TRAIN[0]}: both a test task and a training task"),
        ({"validation_tasks": TEST[:1]}, "both a test task and a validation task"),
        ({"tasks": [TEST[0][:-1]]}, f"Did you mean '{TEST[0]}'"),
        ({"tasks": ["../secret"]}, "no task's name"),
        ({"track": "xlingual"}, "there are no train tasks"),
        ({"grid": {"batch_size": [1, 2]}}, "Add 'validation_tasks'"),
        ({"models": ["copy_demo"]}, "nothing to tune"),
        ({"models": ["bert"]}, "answers no prompts"),
        ({"models": ["gpt"], "max_source_length": 128}, "takes 128 tokens.*Lower that by 8"),
        ({"max_source_length": 240, "method": "p_tuning"}, "virtual_tokens 50 .*Lower that by 42"),
        ({"pack_size": 64}, "pack_size: a prompt may have 96 tokens"),
        ({"models": ["ngc://just-a-name"]}, "Write .* ngc://org"),
    ],
)
def test_refused_at_planning(tmp_path, model_folder, changes, message):
    entry = tiny_ni(**{"models": [model_folder("gpt2")], **changes})
    pretrain = {"bert": tiny_bert(), "gpt": tiny_gpt()}
    with pytest.raises(UserError, match=message):
        project_of(tmp_path, pretrain=pretrain, finetune={"tk": entry}).plan()


def test_t5_in_fp16_is_warned_of(tmp_path, caplog):
    entry = tiny_ni(models=["hf://google-t5/t5-small"], precision="fp16")
    project_of(tmp_path, finetune={"tk": entry}).plan()
    assert "Use 'precision: bf16'" in caplog.text
