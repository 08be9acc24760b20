"""VAE training as a step: its data, where it starts from, resuming, and what follows it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.gpt import tiny_gpt
from support.interruptions import run_with_a_break, weight_files
from support.studies import tiny_bert, tiny_glue
from support.vaes import tiny_scoring, tiny_vae, vae_project
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from makelm.errors import UserError
from makelm.models.vae.folders import load_tokenizers

NO_TOKENIZERS = {"tokenizer": None, "decoder_tokenizer": None}


def result_of(project, entry):
    return project.manifests()[project.rows(entry=entry)[0]["key"]]["result"]


def from_checkpoints(**model):
    """One update, at the rate zero that warmup starts with."""
    return tiny_vae(model=model, steps=1, **NO_TOKENIZERS)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    vae = tiny_vae(snapshots=[3], log_interval=2)
    project = vae_project(tmp_path_factory.mktemp("vae"), pretrain={"vae": vae})
    project.run()
    return project


def test_the_loss_falls_to_the_value_that_stored_results_have(trained):
    """If this fails on purpose, raise the version of the kind `vae`."""
    assert result_of(trained, "vae")["initial_loss"] == pytest.approx(5.89, abs=0.05)
    assert float(trained.rows()[0]["value"]) == pytest.approx(5.3443, abs=2e-4)


def test_the_curves_show_beta_and_a_rate_above_zero_to_the_end(trained):
    (path,) = trained.workdir.glob("store/pretrain/*/history.jsonl")
    points = [point for point in map(json.loads, path.read_text().splitlines()) if "kl" in point]
    assert [point["beta"] for point in points] == pytest.approx([0, 0, 0.25, 1])
    assert all(point["learning_rate"] > 0 for point in points)
    assert points[-1]["loss"] == pytest.approx(points[-1]["reconstruction"] + points[-1]["kl"])


def test_a_resumed_run_has_the_weights_of_an_unbroken_one(tmp_path, trained):
    vae = tiny_vae(snapshots=[3], checkpoint_interval=5)
    project = vae_project(tmp_path, pretrain={"vae": vae})
    assert run_with_a_break(project, after=6) == 8 - 5
    resumed, unbroken = (weight_files(p.model("vae").resolve().parent) for p in (project, trained))
    assert len(resumed) == 2 * 3
    assert resumed == unbroken
    assert result_of(project, "vae") == result_of(trained, "vae")


def test_micro_batches_change_only_rounding(tmp_path):
    vae, losses = tiny_vae(length_weighting=True, steps=4), []
    vae["model"]["dropout"] = 0
    project = vae_project(tmp_path, pretrain={"vae": vae})
    for size in (None, 3):
        project.run(redo=["pretrain"] if size else (), micro_batch_size=size)
        losses.append(result_of(project, "vae")["scores"][0]["value"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_one_trained_bpe_serves_both_halves_and_glue(tmp_path):
    vae = tiny_vae(tokenizer={"train": "bpe", "vocab_size": 360}, decoder_tokenizer=None, steps=1)
    glue = tiny_glue(models="vae", tasks="mrpc")
    project = vae_project(tmp_path, pretrain={"vae": vae}, finetune={"glue": glue})
    project.run()
    pair = load_tokenizers(project.model("vae"))
    assert [(half.first_id, half.last_id) for half in (pair.encoder, pair.decoder)] == [(1, 2)] * 2
    assert [row["status"] for row in project.rows()] == ["ok"] * 3


def test_further_training_starts_at_the_checkpoints_loss(tmp_path, trained):
    more = from_checkpoints(checkpoint=str(trained.model("vae")))
    project = vae_project(tmp_path, pretrain={"more": more})
    project.run()
    before = float(trained.rows()[0]["value"])
    assert result_of(project, "more")["initial_loss"] == pytest.approx(before)


def test_halves_bring_their_weights_and_tokenizers_and_a_gpt2_gets_markers(tmp_path):
    project = vae_project(tmp_path, pretrain={"bert": tiny_bert(steps=1), "gpt": tiny_gpt(steps=1)})
    project.run()
    # As in GPT-2, one token both begins and ends a text.
    gpt = AutoModelForCausalLM.from_pretrained(project.model("gpt"))
    gpt.resize_token_embeddings(320)
    gpt.save_pretrained(tmp_path / "gpt2")
    tokenizer = AutoTokenizer.from_pretrained(project.model("gpt"))
    tokenizer.bos_token = tokenizer.cls_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "gpt2")
    project.study["pretrain"]["vae"] = from_checkpoints(encoder="bert", decoder="./gpt2")
    project.run()
    folder = project.model("vae")
    torch.testing.assert_close(
        AutoModel.from_pretrained(folder / "encoder").encoder.state_dict(),
        AutoModel.from_pretrained(project.model("bert")).encoder.state_dict(),
    )
    table = AutoModelForCausalLM.from_pretrained(folder / "decoder").lm_head.weight
    assert table[:320].equal(gpt.lm_head.weight)
    assert table[322].equal(table[tokenizer.eos_token_id])
    saved = AutoTokenizer.from_pretrained(folder / "decoder")
    assert saved.convert_tokens_to_ids(["<PAD>", "<BOS>", "<EOS>"]) == [320, 321, 322]
    pair, text = load_tokenizers(folder), "the cat likes"
    assert (pair.decoder.first_id, pair.decoder.last_id, pair.decoder.added_ids) == (321, 322, ())
    assert pair.decoder.encode([text]) == [tokenizer.encode(f" {text}", add_special_tokens=False)]
    assert 322 not in pair.decoder.encode(["<EOS>"])[0]
    bert = AutoTokenizer.from_pretrained(project.model("bert"))
    ids = [pair.encoder.first_id, *pair.encoder.encode([text])[0], pair.encoder.last_id]
    assert ids == bert.encode(text)


def test_running_text_is_split_and_long_sentences_are_dropped_and_counted(tmp_path):
    dataset = {"path": "corpus.txt", "documents": "sentences", "max_words": 9}
    project = vae_project(
        tmp_path, datasets={"sentences": dataset}, pretrain={"vae": tiny_vae(steps=1)}
    )
    with project.corpus.open("a") as corpus:
        corpus.write(f"\nA {'long ' * 9}one. Dr. Who stays. Signs {'+-' * 40} go.\n")
    project.run()
    (counts,) = result_of(project, "vae")["corpora"]
    assert counts["train"]["documents"] + counts["validation"]["documents"] == 4 * 200 + 1
    assert (counts["dropped"]["too_many_words"], counts["dropped"]["too_many_tokens"]) == (1, 1)


def test_a_corpus_of_paragraphs_is_refused_with_the_cure(tmp_path):
    project = vae_project(tmp_path, pretrain={"vae": tiny_vae(corpus="text", sequence_length=16)})
    with pytest.raises(UserError, match=r"none is left to train on\. Set 'documents' to sentences"):
        project.run()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_encoder_goes_through_glue(tmp_path, trained, frozen):
    glue = tiny_glue(models=str(trained.model("vae")), freeze_encoder=frozen, learning_rate=0.01)
    project = vae_project(tmp_path, finetune={"glue": glue})
    project.run()
    before = load_file(trained.model("vae") / "encoder" / "model.safetensors")
    after = load_file(project.model("glue") / "model.safetensors")
    for name in ("pooler.dense.weight", "encoder.layer.0.output.dense.weight"):
        assert after[f"bert.{name}"].equal(before[name]) == frozen
    assert [row["status"] for row in project.rows()] == ["ok"]


def test_snapshots_are_scored_and_tuned_under_their_step(trained):
    project = vae_project(
        trained.folder / "more", pretrain=trained.study["pretrain"],
        finetune={"glue": tiny_glue(models="vae/snapshots")},
        evaluate={"latent": tiny_scoring(models="vae/snapshots")},
    )  # fmt: skip
    project.run()
    early, final = project.rows(entry="latent", metric="perplexity")
    assert float(early["value"]) > float(final["value"])
    for rows in ([early, final], project.rows(entry="glue")):
        assert [row["pretrain_step"] for row in rows] == ["3", "final"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kl": {"ratio_zero": 0.9}}, "leaves 0.1 of the cycle"),
        ({"model": {"checkpoint": "bert"}, **NO_TOKENIZERS}, "'bert' is no VAE"),
        ({"model": {"checkpoint": "bert", "latent_size": 8}}, "a checkpoint has its own"),
        ({"model": {"size": "tiny", "encoder": "bert"}}, "a checkpoint brings its own"),
        ({"model": {"size": "tiny", "injection": "none"}}, "Choose from: both, embedding, memory"),
    ],
)
def test_settings_that_cant_work_are_refused_at_planning(tmp_path, changes, message):
    pretrain = {"bert": tiny_bert(), "vae": tiny_vae(**changes)}
    with pytest.raises(UserError, match=message):
        vae_project(tmp_path, pretrain=pretrain).plan()
