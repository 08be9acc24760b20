"""A step with the settings and input contents of a stored one takes that one's files."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from support.gpt import tiny_gpt, tiny_lm
from support.instructions import DATASETS, tiny_model, tiny_sft, tiny_tokenizer
from support.reruns import Killed, computed, say, scores, trained
from support.studies import ROOT, SAMPLES, Project, tiny_bert, tiny_glue, write_corpus

from makelm.benchmarks.sft.spec import TUNE
from makelm.cost.nodes import Nodes
from makelm.report.tables import compute_table
from makelm.results.api import gather_results
from makelm.store.prospects import perhaps_not_needed
from makelm.store.store import Store
from makelm.workdir.verification import check_steps


def compress(project):
    (project.folder / "corpus.txt.gz").write_bytes(gzip.compress(project.corpus.read_bytes()))
    project.study["datasets"]["text"]["path"] = "corpus.txt.gz"


def spared(project):
    plan = project.plan()
    return sorted(plan.todo[key].kind.name for key in perhaps_not_needed(plan))


def fresh_digests(project, stage):
    """Of the study's steps in this workdir, and in an empty one."""
    used = project.plan().graph.steps
    here = {key: one["digest"] for key, one in project.manifests(stage).items() if key in used}
    project.workdir = project.folder / "fresh"
    project.run()
    return here, {key: one["digest"] for key, one in project.manifests(stage).items()}


def test_a_gzipped_corpus_retrains_nothing_and_outlives_its_twins(adapted, capsys):
    before, old_bert = scores(adapted), adapted.model("bert").resolve()
    compress(adapted)
    assert spared(adapted) == ["glue_score", "glue_trial", "glue_trial", "mlm"]
    assert "perhaps not needed]" in say(adapted, capsys, "plan")
    assert computed(adapted) == ["tokenizer", "shards", "select"]
    assert scores(adapted) == before
    bert = adapted.model("bert").resolve()
    assert bert != old_bert
    assert (bert / "model.safetensors").samefile(old_bert / "model.safetensors")
    assert len(Nodes(adapted.plan()).finished) == len(adapted.manifests()) - 4
    say(adapted, capsys, "gc", "--delete")
    assert not old_bert.exists()
    say(adapted, capsys, "verify")
    assert (adapted.model("glue") / "base").resolve() == bert
    config = json.loads((adapted.model("glue") / "adapter_config.json").read_text())
    assert Path(config["base_model_name_or_path"]) == bert
    assert computed(adapted, ["evaluate"]) == ["glue_score"]
    assert scores(adapted) == before


def test_a_cleanup_after_a_kill_keeps_the_twins(adapted, capsys):
    compress(adapted)
    with pytest.raises(Killed):
        computed(adapted, killed_at="shards")
    shutil.rmtree(adapted.workdir / "results")
    say(adapted, capsys, "gc", "--delete")
    assert trained(adapted) == []


def test_other_text_or_another_setting_is_no_twin(adapted):
    adapted.study["pretrain"]["bert"]["model"]["dropout"] = 0.2
    assert spared(adapted) == []
    assert trained(adapted) == ["mlm", "glue_trial", "glue_trial"]
    adapted.study["finetune"]["glue"]["dropout"] = 0.1  # No longer the model's own.
    assert trained(adapted) == ["glue_trial", "glue_trial"]
    write_corpus(adapted.corpus, seed=1)
    assert trained(adapted) == ["mlm", "glue_trial", "glue_trial"]


def test_redo_takes_no_twin_even_after_a_kill(adapted):
    compress(adapted)
    with pytest.raises(Killed):
        computed(adapted, ["pretrain"], killed_at="tokenizer")
    assert spared(adapted) == []
    assert trained(adapted) == ["mlm", "glue_trial", "glue_trial"]


def test_a_damaged_twin_is_passed_over(adapted):
    weights = adapted.model("bert") / "model.safetensors"
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    compress(adapted)
    assert trained(adapted) == ["mlm"]
    assert (adapted.model("bert") / "model.safetensors").read_bytes() == sound


def test_what_follows_a_selection_stays_while_its_winner_does(adapted):
    adapted.study["finetune"]["glue"] = tiny_glue(steps=30, learning_rate=1e-2)
    adapted.study["finetune"]["next"] = tiny_glue(models="glue", tasks="mrpc")
    adapted.study["pretrain"]["bert"]["model"]["init_std"] = 0.2
    adapted.run()
    (score,) = adapted.rows(entry="glue")
    del adapted.study["finetune"]["glue"]["learning_rate"]
    for grid in ([1e-2, 1e-8], [1e-2, 1e-8, 1e-9]):
        adapted.study["finetune"]["glue"]["grid"] = {"learning_rate": grid}
        assert computed(adapted) == ["glue_trial", "select"]
        assert [row["key"] for row in adapted.rows(entry="glue", selected=True)] == [score["key"]]


@pytest.mark.parametrize(
    ("entry", "defaults"),
    [
        (tiny_bert(), {"dropout": 0.1}),
        (tiny_gpt({"type": "roberta"}, objective="mlm"), {"dropout": 0.1}),
        (tiny_gpt(), {"dropout": 0.1}),
        (tiny_gpt({"type": "llama"}), {"dropout": 0, "kv_heads": 2}),
        (tiny_bert(objective="vae", sequence_length=64), {"dropout": 0.1}),
    ],
    ids=["bert", "roberta", "gpt2", "llama", "vae"],
)
def test_defaults_written_out_give_the_model_that_training_would(tmp_path, entry, defaults):
    shape = {name: value for name, value in entry["model"].items() if name != "max_positions"}
    project = Project(tmp_path, pretrain={"one": entry | {"model": shape, "steps": 2}})
    project.run()
    entry = project.study["pretrain"]["one"]
    entry["model"] = shape | defaults | {"max_positions": 512, "init_std": 0.02}
    entry["tokenizer"] = entry["tokenizer"] | {"lowercase": entry["tokenizer"]["train"] != "bpe"}
    assert computed(project) == ["tokenizer"]
    reused, fresh = fresh_digests(project, "pretrain")
    assert reused == fresh


def test_one_more_metric_is_taken_from_the_stored_predictions(adapted):
    files = {"train": "train.tsv", "validation": "dev.tsv"}
    task = {split: str(SAMPLES / "SST-2" / name) for split, name in files.items()}
    own = tiny_glue(dataset=None, tasks=None, custom_tasks={"own": task}, select_on="holdout")
    adapted.study |= {"finetune": {"glue": own, "next": tiny_glue(models="glue")}, "evaluate": {}}
    adapted.run()
    task["metrics"] = ["accuracy", "matthews_correlation", "macro_f1"]
    own["dropout"] = 0.1
    assert trained(adapted) == []
    reused, fresh = fresh_digests(adapted, "finetune")
    assert reused == fresh


def test_sft_is_tuned_again_only_on_other_rows(tmp_path):
    shutil.copytree(ROOT / "samples" / "sft", tmp_path / "rows")
    validation = tmp_path / "rows" / "validation.jsonl"
    validation.write_text("".join(validation.read_text().splitlines(keepends=True)[:4]))
    entry = tiny_sft(models=tiny_model(tmp_path / "gpt", "gpt2"), max_length=None)
    project = Project(tmp_path, datasets={"rows": {"path": "rows"}}, finetune={"chat": entry})
    project.run()
    (tuned,) = project.manifests("finetune").values()
    entry |= {"max_eval_examples": 8, "max_length": tuned["result"]["max_length"]}
    assert trained(project) == []
    assert project.rows(metric="exact_match")[0]["examples"] == "8"
    entry["max_eval_examples"] = 3
    assert trained(project) == []
    entry["max_eval_examples"] = None
    shutil.copy(ROOT / "samples" / "sft" / "validation.jsonl", validation)
    assert trained(project) == ["sft_trial"]  # Nobody knows what it would do by the new rows.


def test_fewer_validation_rows_reuse_a_tuning_just_if_it_would_end_alike(tmp_path):
    entry = tiny_sft(
        models=tiny_model(tmp_path / "gpt", "gpt2"), steps=12, eval_interval=1, learning_rate=0.1,
        early_stopping={"patience": 2}, max_new_tokens=1,
    )  # fmt: skip

    def outcome(project):
        (key,) = (one.key for one in project.plan().graph.steps.values() if one.kind == TUNE)
        tuned = project.manifests("finetune")[key]
        ending = [tuned["result"][name] for name in ("steps", "kept_step", "stopped_early")]
        return ending, tuned["outputs"]["model/model.safetensors"]

    whole = Project(tmp_path, datasets=DATASETS, finetune={"chat": entry})
    entry["max_eval_examples"] = None
    whole.run()
    first, reused = outcome(whole), []
    for seed in range(4):
        entry |= {"max_eval_examples": 2, "subset_seed": seed}
        fresh = Project(tmp_path, datasets=DATASETS, finetune={"chat": entry})
        fresh.workdir = tmp_path / f"fresh-{seed}"
        fresh.run()
        reused.append(trained(whole) == [])
        assert outcome(whole) == outcome(fresh)
        assert reused[-1] == (outcome(fresh) == first)
    assert set(reused) == {True, False}


@pytest.mark.parametrize("method", ["all_weights", "lora", "p_tuning"])
def test_without_early_stopping_other_validation_rows_are_only_scored(tmp_path, method):
    entry = tiny_sft(
        models=tiny_model(tmp_path / "gpt", "gpt2"), early_stopping=False, method=method
    )
    project = Project(tmp_path, datasets=DATASETS, finetune={"chat": entry})
    project.run()
    (before,) = project.rows(metric="loss")
    entry["max_eval_examples"] = 7
    assert trained(project) == []
    assert not any(finding.damage for finding in check_steps(Store(project.workdir)))
    (reused,), project.workdir = project.rows(metric="loss"), tmp_path / "fresh"
    project.run()
    (fresh,) = project.rows(metric="loss")
    assert reused["examples"] == fresh["examples"] == "7"
    assert float(reused["value"]) == pytest.approx(float(fresh["value"]), rel=1e-6)
    assert float(reused["value"]) != pytest.approx(float(before["value"]), rel=1e-4)


def test_an_edited_chat_template_reaches_the_model_without_pretraining(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    template = tmp_path / "tokenizer" / "chat_template.jinja"
    template.write_text("{{ messages }}")
    project = Project(tmp_path, pretrain={"gpt": tiny_gpt(tokenizer="./tokenizer", snapshots=[2])})
    project.run()
    template.write_text("{{ messages[0] }}")
    assert computed(project) == []
    assert (project.model("gpt") / template.name).read_text() == "{{ messages[0] }}"
    template.unlink()
    assert computed(project) == []
    assert not any(finding.damage for finding in check_steps(Store(project.workdir)))
    reused, fresh = fresh_digests(project, "pretrain")
    assert reused == fresh


def test_models_with_one_tokenizer_share_their_shards_but_not_their_scores(tmp_path):
    wider = tiny_gpt({"hidden_size": 24})
    project = Project(
        tmp_path,
        pretrain={"gpt": tiny_gpt(snapshots=[2]), "wider": wider},
        evaluate={"lm": tiny_lm(models=["gpt/snapshots", "wider"])},
    )
    kinds = computed(project)
    assert (kinds.count("shards"), kinds.count("lm")) == (2, 3)
    assert len({row["value"] for row in project.rows(entry="lm", metric="loss")}) == 3


def test_a_run_that_two_entries_reuse_counts_once(adapted):
    def tokens():
        plan = adapted.plan()
        sheet = compute_table(gather_results(plan.graph.outline, plan.store))
        return sheet.lines[-1][sheet.headings.index("tokens")]

    before, same = tokens(), tiny_bert()
    same["model"]["dropout"] = 0.1
    adapted.study["pretrain"]["same"] = same
    assert computed(adapted) == []
    assert tokens() == before
