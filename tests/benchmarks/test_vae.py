"""`benchmark: vae` as a step."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support.studies import tiny_bert
from support.vaes import HELD_OUT, KNOWN, tiny_scoring, tiny_vae, trained_vaes, vae_project
from transformers import AutoModelForCausalLM, AutoTokenizer

from makelm.errors import UserError

TEXTS = ["the cat likes green apples.", "a dog finds the great river.", "my friend"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return trained_vaes(tmp_path_factory.getbasetemp())


def scores(project, **wanted):
    return {row["metric"]: float(row["value"]) for row in project.rows(entry="latent", **wanted)}


def scoring(folder, model, texts=TEXTS, **changes):
    (folder / "test.txt").write_text("\n".join(texts))
    entry = tiny_scoring(models=str(model), dataset="test", **changes)
    datasets = {"test": {"path": "test.txt", "documents": "lines"}}
    return vae_project(folder, datasets=datasets, evaluate={"latent": entry})


def test_a_high_beta_empties_the_latent_and_the_collapse_is_flagged(trained):
    free, tight = (scores(trained, **{"kl.beta": beta}) for beta in (0, 8))
    assert free["kl"] > 100 * tight["kl"]
    assert free["mutual_information"] == pytest.approx(math.log(12), abs=0.4)
    assert (free["active_units"], free["collapsed"]) == (8, 0)
    assert (tight["active_units"], tight["collapsed"]) == (0, 1)
    warnings = [m["result"]["warnings"] for m in trained.manifests("evaluate").values()]
    assert sorted("has collapsed" in "".join(texts) for texts in warnings) == [False, True]


def test_the_scores_are_those_that_stored_results_have(tmp_path):
    """If only this fails on purpose, raise the version of the kind `vae_score`."""
    project = vae_project(
        tmp_path, pretrain={"vae": tiny_vae()}, evaluate={"latent": tiny_scoring()}
    )
    project.run()
    values = scores(project)
    names = ("perplexity", "reconstruction", "kl")
    assert [values[name] for name in names] == pytest.approx(
        [199.685, 47.2276, 0.03807], rel=2e-4, abs=1e-4
    )


def test_a_vae_that_ignores_its_latent_has_its_decoders_perplexity(tmp_path, trained):
    folder = shutil.copytree(trained.model("vae-kl.beta=8"), tmp_path / "vae")
    zeros = {"posterior.weight": torch.zeros(16, 32), "embedding.weight": torch.zeros(32, 8)}
    save_file(zeros, folder / "latent.safetensors")
    project = scoring(tmp_path, folder)
    project.run()
    tokenizer = AutoTokenizer.from_pretrained(folder / "decoder")
    decoder = AutoModelForCausalLM.from_pretrained(folder / "decoder")
    rows = [tokenizer(f" {text}", return_tensors="pt").input_ids for text in TEXTS]
    nats = sum(decoder(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    tokens = sum(row.numel() for row in rows)
    assert scores(project) == pytest.approx(
        {
            "perplexity": math.exp(nats / (tokens - 3)),
            "perplexity_with_bos": math.exp(nats / tokens),
            "bits_per_byte": nats / math.log(2) / len("".join(TEXTS)),
            "negative_elbo": nats / 3,
            "reconstruction": nats / 3,
            "kl": 0,
            "mutual_information": 0,
            "active_units": 0,
            "collapsed": 1,
        },
        rel=1e-5,
        abs=1e-9,
    )


def test_scores_are_the_same_at_any_batch_size(trained, tmp_path):
    entry = tiny_scoring(models=str(trained.model("vae-kl.beta=0")), batch_size=1)
    project = vae_project(tmp_path, evaluate={"latent": entry})
    shutil.copy(trained.corpus, project.corpus)
    project.run()
    assert scores(project) == pytest.approx(scores(trained, **{"kl.beta": 0}), rel=1e-4)


def test_interpolations_lead_from_one_sentence_to_another(trained):
    key = trained.rows(entry="latent", **{"kl.beta": 0})[0]["key"]
    chains = json.loads(
        (trained.workdir / "store/evaluate" / key / "interpolations.json").read_text()
    )
    assert [len(chain) for chain in chains] == [8, 8, 8]
    ends = [pair for chain in chains for pair in (chain[:2], chain[:-3:-1]) if pair[0] in KNOWN]
    assert len(ends) >= 4
    assert all(given == written for given, written in ends)


def test_the_held_out_sentences_are_those_of_pretraining(trained, tmp_path):
    model = str(trained.model("vae-kl.beta=0"))
    entry = tiny_scoring(models=model, holdout_fraction=0.25, max_examples=None)
    project = vae_project(tmp_path, evaluate={"latent": entry | {"importance_samples": 1}})
    shutil.copy(trained.corpus, project.corpus)
    project.run()
    (row,) = project.rows(metric="kl")
    assert row["split"] == "validation"
    assert row["examples"] == trained.rows(entry="vae")[0]["examples"] == str(len(HELD_OUT))


@pytest.mark.parametrize(
    ("texts", "message"),
    [(TEXTS[:1], "scores need 2 sentences, not 1"), (["a", "a dog " * 40], "the model takes 30")],
)
def test_a_corpus_that_cant_be_scored_is_refused(tmp_path, trained, texts, message):
    with pytest.raises(UserError, match=message):
        scoring(tmp_path, trained.model("vae-kl.beta=0"), texts).run()


def test_another_kind_of_model_is_refused_at_planning(tmp_path):
    entry = tiny_scoring(models="bert")
    with pytest.raises(UserError, match="'bert' is no VAE"):
        vae_project(tmp_path, pretrain={"bert": tiny_bert()}, evaluate={"latent": entry}).plan()
