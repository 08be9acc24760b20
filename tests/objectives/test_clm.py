"""Causal-LM pretraining as a step: its data, its speed, resuming, and what follows it."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from support.gpt import tiny_gpt, tiny_lm
from support.interruptions import run_with_a_break, weight_files
from support.studies import Project, tiny_glue
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from makelm.benchmarks.glue.examples import load_examples
from makelm.data.megatron import MegatronReader, write_megatron
from makelm.errors import UserError

SPLIT = {"split": "8,1,1", "learning_rate": 0.02, "steps": 12, "max_eval_examples": 100}


def manifest_of(project, entry):
    return project.manifests()[project.rows(entry=entry)[0]["key"]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("gpt"), pretrain={"gpt": tiny_gpt(**SPLIT)})
    project.run(peak_tflops=0.5, activation_checkpointing=True)
    return project


@pytest.fixture(scope="module")
def shard(trained):
    (index,) = trained.workdir.glob("store/preprocess/*/train-00000.idx")
    return MegatronReader(index.with_suffix(""))


def on_pair(folder, trained, sequences, **changes):
    """A study of a Megatron pair in the folder `data`, with the trained model's tokenizer."""
    (folder / "data").mkdir()
    with write_megatron(folder / "data" / "text", "<i4") as writer:
        for sequence in sequences:
            writer.add(np.array(sequence))
    gpt = tiny_gpt(**SPLIT | {"tokenizer": str(trained.model("gpt"))} | changes)
    return Project(folder, datasets={"text": {"megatron": "data/text"}}, pretrain={"gpt": gpt})


def test_the_loss_falls_to_the_value_that_stored_results_have(trained):
    """If this fails on purpose, raise the version of the kind `clm`."""
    assert manifest_of(trained, "gpt")["result"]["initial_loss"] == pytest.approx(5.95, abs=0.05)
    (row,) = trained.rows(split="validation")
    assert float(row["value"]) == pytest.approx(4.1392, abs=2e-4)


@pytest.mark.parametrize(("split", "first"), [("validation", 160), ("test", 180)])
def test_held_out_loss_is_transformers_own_on_that_part(trained, shard, split, first):
    model = AutoModelForCausalLM.from_pretrained(trained.model("gpt"))
    ids = torch.tensor(
        shard.tokens[shard.token_start(first) : shard.token_start(first + 20)].tolist()
    )
    rows = [ids[None, start : start + 33] for start in range(0, len(ids) - 1, 32)]
    total = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    (row,) = trained.rows(split=split)
    assert float(row["value"]) == pytest.approx(total / (len(ids) - 1), rel=1e-5)


def test_speed_is_in_the_manifest_and_the_curve(trained):
    manifest = manifest_of(trained, "gpt")
    found, rate = manifest["measurements"], manifest["measurements"]["tokens_per_second"]
    layers, head = 2 * (24 * 16**2 + 4 * 32 * 16), 2 * 16 * 384
    assert found["tflops"] == pytest.approx((4 * layers + 3 * head) * rate / 1e12)
    assert found["mfu"] == pytest.approx(3 * (layers + head) * rate / 0.5e12)
    curve = trained.workdir / "store" / "pretrain" / manifest["key"] / "history.jsonl"
    assert {"tflops", "mfu"} <= json.loads(curve.read_text().splitlines()[1]).keys()


def test_a_resumed_run_has_the_weights_of_an_unbroken_one(tmp_path, trained):
    project = Project(tmp_path, pretrain={"gpt": tiny_gpt(**SPLIT, checkpoint_interval=5)})
    assert run_with_a_break(project, after=7) == 12 - 5
    assert weight_files(project.model("gpt").resolve()) == weight_files(
        trained.model("gpt").resolve()
    )


def test_a_read_only_pair_is_used_in_place_and_trains_as_its_text_does(tmp_path, trained, shard):
    project = on_pair(tmp_path, trained, map(shard.sequence, range(200)))
    project.study["evaluate"] = {"lm": tiny_lm()}
    files = sorted((tmp_path / "data").iterdir())
    for path in (*files, tmp_path / "data"):
        path.chmod(0o555)
    project.run()
    assert sorted((tmp_path / "data").iterdir()) == files
    assert not list(project.workdir.rglob("*.bin"))
    assert weight_files(project.model("gpt").resolve()) == weight_files(
        trained.model("gpt").resolve()
    )
    texts = project.corpus.read_text().split("\n\n")[:8]
    assert manifest_of(project, "lm")["result"]["bytes"] == len("".join(texts))


def test_a_pair_of_another_tokenizer_or_cut_off_is_refused_by_name(tmp_path, trained):
    project = on_pair(tmp_path, trained, [[5, 6, 7], [8, 320]])
    with pytest.raises(UserError, match=r"text\.bin: token 4 has id 320, outside the vocabulary"):
        project.run()
    tokens = tmp_path / "data" / "text.bin"
    tokens.write_bytes(tokens.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"text\.bin is cut off"):
        project.run()


def test_an_empty_test_part_warns_and_an_empty_validation_part_stops(tmp_path, trained, caplog):
    project = on_pair(tmp_path, trained, [range(5, 25)] * 20, split=[949, 50, 1], steps=1)
    project.run()
    assert "the test part of 'text' is empty: split [949, 50, 1] gives it 0 of 20" in caplog.text
    assert [row["split"] for row in project.rows()] == ["validation"]
    project.study["pretrain"]["gpt"]["split"] = [99, 1]
    with pytest.raises(UserError, match="the validation part of 'text' is empty"):
        project.run()


def test_text_and_a_pair_blend_by_weight(tmp_path, trained):
    blend = {"corpus": ["text", "more"], "corpus_weights": [3, 1], "split": None, "steps": 2}
    project = on_pair(tmp_path, trained, [range(5, 38)] * 5, **blend)
    project.study["datasets"]["more"] = {"path": "corpus.txt"}
    project.run()
    pair, text = manifest_of(project, "gpt")["result"]["blend"]
    assert pair == {"tokens": {"train": 4 * 33, "validation": 33}, "passes": 12 / 4}
    assert text["passes"] == 4 / ((text["tokens"]["train"] - 1) // 32)


def test_megatrons_two_bpe_files_give_gpt2s_ids(tmp_path):
    names = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
    for name in names.values():
        shutil.copy(hf_hub_download("openai-community/gpt2", name), tmp_path / f"gpt2-{name}")
    files = {role: f"gpt2-{name}" for role, name in names.items()}
    gpt = tiny_gpt(tokenizer=files, split=[9, 1], steps=1, batch_size=1, max_eval_examples=1)
    project = Project(tmp_path, pretrain={"gpt": gpt}, finetune={"glue": tiny_glue(models="gpt")})
    project.corpus.write_text("Hello world\n\n" * 50)
    project.run()
    (index,) = project.workdir.glob("store/preprocess/*/train-00000.idx")
    assert MegatronReader(index.with_suffix("")).sequence(0).tolist() == [15496, 995, 50256]
    tokenizer = AutoTokenizer.from_pretrained(project.model("gpt"))
    assert tokenizer("Hello world")["input_ids"] == [15496, 995]
    assert [row["status"] for row in project.rows(entry="glue")] == ["ok"]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_glue_predictions_of_a_gpt_dont_depend_on_padding(tmp_path, kind):
    glue = tiny_glue(models="gpt", tasks="stsb", learning_rate=0.01, max_length=128)
    project = Project(tmp_path, pretrain={"gpt": tiny_gpt({"type": kind})}, finetune={"glue": glue})
    project.run()
    (path,) = project.workdir.glob("store/finetune/*/examples-validation.jsonl")
    found = [json.loads(line)["prediction"] for line in path.read_text().splitlines()]
    (task,) = (key for key, m in project.manifests().items() if m["kind"] == "task")
    examples = load_examples(project.workdir / "store" / "preprocess" / task, "validation")
    tokenizer = AutoTokenizer.from_pretrained(project.model("glue"))
    model = AutoModelForSequenceClassification.from_pretrained(project.model("glue"))
    alone = [
        model(tokenizer(*pair, truncation=True, max_length=128, return_tensors="pt").input_ids)
        for pair in list(zip(examples.first, examples.second, strict=True))[:8]
    ]
    assert found[:8] == pytest.approx([output.logits.item() for output in alone], abs=1e-5)
    assert len(set(found[:8])) > 1


def test_continuing_starts_at_the_checkpoints_loss(tmp_path, trained):
    more = tiny_gpt(**SPLIT) | {"model": {"checkpoint": str(trained.model("gpt"))}, "steps": 1}
    project = Project(tmp_path, pretrain={"more": more | {"tokenizer": None}})
    project.run()
    before = float(trained.rows(split="validation")[0]["value"])
    assert manifest_of(project, "more")["result"]["initial_loss"] == pytest.approx(before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"split": [1, 0, 0]}, "the first two above zero"),
        ({"split": [9, 1], "holdout_fraction": 0.1}, "give this or 'split'"),
        ({"corpus_weights": [1, 2]}, "give one weight for each of text"),
        ({"model": {"kv_heads": 1}}, "'gpt2' has none"),
        ({"model": {"type": "lama"}}, "Did you mean 'llama'"),
        ({"model": {"type": "llama", "hidden_size": 18}}, "rotary positions need an even"),
    ],
)
def test_settings_that_cant_work_are_refused_at_planning(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Project(tmp_path, pretrain={"gpt": tiny_gpt(**changes)}).plan()


def test_a_snapshot_is_the_model_of_a_run_that_ends_there(tmp_path):
    schedule = {"kind": "cosine", "decay_steps": 6}
    pretrain = {
        "gpt": tiny_gpt(schedule=schedule, snapshots=[3, 1], log_interval=6, eval_interval=6),
        "short": tiny_gpt(schedule=schedule, steps=3),
    }
    lm = tiny_lm(models=["gpt/snapshots", "short"], max_examples=2)
    project = Project(tmp_path, pretrain=pretrain, evaluate={"lm": lm})
    project.run()
    rows = project.rows(metric="perplexity")
    values = {(row["model"], row["pretrain_step"]): float(row["value"]) for row in rows}
    assert values["gpt", "1"] > values["gpt", "3"] == values["short", ""] > values["gpt", "final"]
    assert manifest_of(project, "gpt")["result"]["snapshots"] == {"1": 256, "3": 768}
