"""`benchmark: lm` against transformers' own loss."""

import json
import math

import numpy as np
import pytest
import torch
from support.gpt import tiny_gpt, tiny_lm
from support.studies import Project, tiny_bert
from transformers import AutoModelForCausalLM, AutoTokenizer

from makelm.benchmarks.lm.steps import Windows
from makelm.data.megatron import write_megatron
from makelm.data.token_stream import TokenSpan, TokenStream
from makelm.errors import UserError

TEXTS = [
    "the cat likes green apples.",
    "naïve café, 東京 — a dog finds the great river. " * 2 + "End",
]
ARMS = {
    "whole": {"window": 128},
    "sliding": {"window": 16, "stride": 5},
    "disjoint": {"window": 16, "stride": 16},
    "usual": {"window": None},
}


def scoring(folder, **sections):
    (folder / "test.txt").write_text("\n\n".join(TEXTS), encoding="utf-8")
    return Project(folder, datasets={"test": {"path": "test.txt"}}, **sections)


def transformers_nats(folder, window, stride):
    """The summed loss, from windows whose context transformers is told to ignore, and the count."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    end = tokenizer.eos_token_id
    ids = [end]
    for text in TEXTS:
        ids += [*tokenizer(text, add_special_tokens=False).input_ids, end]
    total, done = 0.0, 1
    while done < len(ids):
        stop = min(len(ids), done + (window if done == 1 else stride))
        row = torch.tensor([ids[max(0, stop - window - 1) : stop]])
        labels = row.clone()
        labels[:, : done - stop] = -100
        with torch.no_grad():
            total += model(row, labels=labels).loss.item() * (stop - done)
        done = stop
    return total, len(ids) - 1


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    gpt = tiny_gpt({"max_positions": 256}, learning_rate=0.02)
    gpt["matrix"] = {"model.type": ["gpt2", "llama"]}
    evaluate = {"lm": tiny_lm(dataset="test", matrix={"arm": ARMS})}
    project = scoring(tmp_path_factory.mktemp("lm"), pretrain={"gpt": gpt}, evaluate=evaluate)
    project.run(micro_batch_size=2)
    return project


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("arm", "window", "stride"),
    [("whole", 128, 64), ("sliding", 16, 5), ("disjoint", 16, 16), ("usual", 32, 16)],
)
def test_perplexity_is_that_of_transformers_own_loss(scored, kind, arm, window, stride):
    nats, count = transformers_nats(scored.model(f"gpt-model.type={kind}"), window, stride)
    rows = scored.rows(entry="lm", arm=arm, **{"model.type": kind})
    size = len("".join(TEXTS).encode())
    assert {row["metric"]: float(row["value"]) for row in rows} == pytest.approx(
        {
            "perplexity": math.exp(nats / count),
            "loss": nats / count,
            "bits_per_byte": nats / math.log(2) / size,
        },
        rel=1e-5,
    )
    result = scored.manifests()[rows[0]["key"]]["result"]
    assert (result["window"], result["stride"]) == (window, stride)
    path = scored.workdir / "store" / "evaluate" / rows[0]["key"] / "examples-test.jsonl"
    documents = [json.loads(line) for line in path.read_text().splitlines()]
    assert [sum(row[name] for row in documents) for name in ("loss", "targets")] == pytest.approx(
        [nats, count], rel=1e-5
    )


def test_the_scores_are_those_that_stored_results_have(scored):
    """If only this fails on purpose, raise the version of the kind `lm`."""
    rows = scored.rows(entry="lm", arm="usual", **{"model.type": "gpt2"})
    values = {row["metric"]: float(row["value"]) for row in rows}
    assert [values["loss"], values["bits_per_byte"]] == pytest.approx([5.5006, 5.1179], abs=1e-3)


@pytest.mark.parametrize("repeat_first", [False, True])
@pytest.mark.parametrize(("window", "stride"), [(2, 1), (4, 4), (5, 3), (20, 7), (50, 50)])
def test_windows_predict_each_token_once_from_what_precedes_it(
    tmp_path, window, stride, repeat_first
):
    with write_megatron(tmp_path / "a", "<u2") as writer:
        writer.add(np.arange(1, 21))
    windows = Windows(
        TokenSpan(TokenStream([tmp_path / "a"]), 0, 20), window, stride, 0, repeat_first
    )
    batch = windows.collate(range(windows.count)).tensors
    assert batch["labels"][batch["scored"]].tolist() == list(range(1, 21))
    assert (batch["input_ids"] + 1 == batch["labels"])[batch["scored"]].all()
    assert batch["input_ids"].shape[1] == min(window, 20)
    assert not repeat_first or not batch["input_ids"][:, 0].any()


def test_the_held_out_documents_are_those_of_pretraining(tmp_path):
    lm = tiny_lm(holdout_fraction=0.1, max_examples=None)
    gpt = tiny_gpt(holdout_fraction=0.1, steps=1)
    project = Project(tmp_path, pretrain={"gpt": gpt}, evaluate={"lm": lm})
    project.run()
    (training,) = project.manifests("pretrain").values()
    (scores,) = project.manifests("evaluate").values()
    assert scores["result"]["tokens"] == training["result"]["blend"][0]["tokens"]["validation"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": "bert"}, "'bert' is not a causal LM"),
        ({"window": 129}, "the model takes 128 tokens, not 129"),
        ({"stride": 33}, "it would skip text"),
        ({"grid": {"stride": [1, 2]}}, "Compare settings under 'matrix'"),
    ],
)
def test_what_cant_be_scored_is_refused_at_planning(tmp_path, changes, message):
    pretrain = {"gpt": tiny_gpt(), "bert": tiny_bert()}
    with pytest.raises(UserError, match=message):
        Project(tmp_path, pretrain=pretrain, evaluate={"lm": tiny_lm(**changes)}).plan()


def test_a_window_beyond_the_trained_length_warns(tmp_path, caplog):
    Project(tmp_path, pretrain={"gpt": tiny_gpt()}, evaluate={"lm": tiny_lm(window=64)}).plan()
    assert "gpt was trained on 32 tokens at a time" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_models_perplexity_is_that_of_transformers_own_loss(tmp_path, name):
    lm = tiny_lm(dataset="test", models=f"hf://{name}", window=32)
    project = scoring(tmp_path, evaluate={"lm": lm})
    project.run()
    (folder,) = tmp_path.glob("work/store/download/*/files")
    nats, count = transformers_nats(folder, 32, 16)
    (row,) = project.rows(metric="perplexity")
    assert float(row["value"]) == pytest.approx(math.exp(nats / count), rel=1e-4)
