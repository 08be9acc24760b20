"""`benchmark: lm_eval`, with the real harness on local rows and on the stand-in hub."""

import os
from contextlib import chdir

import pytest
import torch
from support.hub_server import HubServer, parquet_bytes
from support.instructions import tiny_model, tiny_tokenizer
from support.questions import hub_rows, write_harness_tasks
from support.studies import Project
from transformers import AutoModelForCausalLM

import makelm
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError

TASKS = ["own_piqa", "own_lambada", "own_text", "own_answers"]


def project_with(folder, kind="gpt2", **entry):
    write_harness_tasks(folder / "harness")
    tiny_model(folder / "model", kind)
    entry = {"benchmark": "lm_eval", "models": "./model", "include_path": "harness", **entry}
    return Project(folder, evaluate={"asked": entry})


def direct(folder, tasks, **options):
    """What the harness gives when it is called as its manual says."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    with chdir(folder / "harness"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It takes seconds.
        manager = TaskManager(include_path=folder / "harness", include_defaults=False)
        return simple_evaluate(
            "hf", {"pretrained": str(folder / "model")}, tasks, device="cpu", task_manager=manager,
            bootstrap_iters=0, **options,
        )  # fmt: skip


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("t5", marks=pytest.mark.studies)])
def test_the_table_has_the_harnesss_own_scores(tmp_path, kind):
    tasks = TASKS if kind == "gpt2" else TASKS[:2]
    project = project_with(tmp_path, kind, tasks=tasks, shots=1)
    project.run()
    found, results = direct(tmp_path, tasks, num_fewshot=1), makelm.load_results(project.workdir)
    expected = {
        (task, key.removesuffix(",none").replace(",", "_")): value
        * (100 if key.startswith(("acc", "exact")) else 1)
        for task, own in found["results"].items()
        for key, value in own.items()
        if "," in key and "stderr" not in key
    }
    table = results.tables["asked"]
    assert table.set_index(["task", "metric"])["mean"].to_dict() == pytest.approx(expected, 1e-4)
    sums = [ll for one in found["samples"]["own_piqa"] for ll, _ in one["filtered_resps"]]
    rows = results.examples("asked", task="own_piqa")
    assert rows.loglikelihoods.sum() == pytest.approx(sums, abs=1e-4)


def test_a_model_pretrained_here_reads_a_text_after_what_ended_its_documents(tmp_path):
    project = project_with(tmp_path, tasks="own_text")
    tiny_model(tmp_path / "model", "gpt2", training_sequence_length=64, initializer_range=0.3)
    tokenizer = tiny_tokenizer()
    tokenizer.sep_token = "<pad>"  # Beside another eos_token.
    tokenizer.save_pretrained(tmp_path / "model")
    project.run()
    text = hub_rows("lambada_openai", "test")[0]["text"]
    end = load_tokenizer(tmp_path / "model").end_of_document_id
    ids = torch.tensor([[end, *tokenizer.encode(text)]])
    loss = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(ids, labels=ids).loss.item()
    found = makelm.load_results(project.workdir).examples("asked").loglikelihoods[0]
    assert found == pytest.approx([-loss * (ids.numel() - 1)], abs=1e-3)


def test_the_harnesss_version_and_the_task_files_enter_the_key(tmp_path, monkeypatch):
    project = project_with(tmp_path, tasks="own_piqa")

    def keys():
        return set(project.plan().graph.steps)

    first = keys()
    write_harness_tasks(tmp_path / "harness", seed=1)
    second = keys()
    monkeypatch.setattr("makelm.benchmarks.lm_eval.spec.harness_version", lambda: "0.4.14")
    assert not (first & second or second & keys())
    monkeypatch.setattr("makelm.benchmarks.lm_eval.spec.harness_version", lambda: None)
    with pytest.raises(UserError, match="pip install 'lm-eval"):
        project.plan()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("piqa-test", "../piqa-test", "lies outside 'include_path'"),
        ("{{goal}}", "{{gaol}}", "the harness failed on own_piqa: .*gaol"),
        ("test_split", "unsafe_code: true\ntest_split", "executes the code that a model writes"),
    ],
)
def test_a_task_that_cannot_be_scored_stops_at_its_download(tmp_path, old, new, message):
    project, file = project_with(tmp_path, tasks="own_piqa"), tmp_path / "harness/own_piqa.yaml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        project.run()
    assert not project.manifests("download")


def test_a_run_that_the_harness_refuses_says_why_and_keeps_its_row(tmp_path):
    project = project_with(tmp_path, tasks="own_piqa", max_length=4)
    with pytest.raises(UserError, match="longer than 'max_length'"):
        project.run()
    results = makelm.load_results(project.workdir)
    assert list(results.runs.task) == ["own_piqa"] and results.num_unfinished == 1


@pytest.mark.studies
def test_a_built_in_task_is_downloaded_pinned_and_scored_offline_on_two_ranks(tmp_path):
    project = project_with(tmp_path, tasks=["piqa", "own"], matrix={"shots": [0, 1]})
    project.study["report"]["baseline"] = {"shots": 0}
    files = {}
    for split, made_as in (("train", "train"), ("validation", "test")):
        rows = hub_rows("piqa", made_as)
        files[split] = [parquet_bytes({name: [row[name] for row in rows] for name in rows[0]})]
    (profile := tmp_path / "profile").mkdir()
    (profile / "config.yaml").write_text("cores: 2\n")
    (profile / "makelm.yaml").write_text("resources: {evaluate: {ranks_per_node: 2, threads: 1}}\n")
    with HubServer() as hub:
        commit = hub.add_dataset("baber/piqa", {"default": files})
        project.makelm(
            "run", "--profile", profile, env=os.environ | hub.environment(tmp_path / "hf")
        )
    assert commit in (project.workdir / "makelm.lock").read_text()
    results = makelm.load_results(project.workdir)
    expected = direct(tmp_path, ["own"])
    sums = [ll for one in expected["samples"]["own_piqa"] for ll, _ in one["filtered_resps"]]
    rows = results.examples("asked", task="piqa", shots=0)
    assert rows.loglikelihoods.sum() == pytest.approx(sums, abs=1e-4)
    for task in ("own", "own_piqa", "own_boolq"):
        (row,) = project.rows(task=task, metric="acc", shots=0)
        assert float(row["value"]) == pytest.approx(100 * expected["results"][task]["acc,none"])
    assert not results.comparisons["asked"].difference_remarks.str.contains("needs seeds").any()
