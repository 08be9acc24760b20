"""`makelm.load_results` gives what the files have, and each example with the user's own names."""

import json
import shutil

import pandas as pd
import pytest
from support.gpt import tiny_gpt
from support.studies import Project, tiny_bert

import makelm

REVIEWS = {f"r{n}": (f"the cat likes {n} apples", ["good", "bad"][n % 2]) for n in range(12)}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    lines = [f"{name},{text},{label}" for name, (text, label) in REVIEWS.items()]
    (folder / "reviews.csv").write_text("\n".join(["review_id,text,label", *lines]))
    rows = [{"id": f"q{n}", "prompt": f"the cat {n}", "completion": "likes"} for n in range(4)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"train": "reviews.csv", "validation": "reviews.csv"}
    gpt = tiny_gpt(
        steps=4, batch_size=2, sequence_length=16, snapshots=[1], grid={"weight_decay": [0, 1]}
    )
    gpts = ["gpt/snapshots", "more"]
    chat = {"benchmark": "sft", "test": "rows.jsonl", "models": "gpt", "max_new_tokens": 2}
    made = Project(
        folder,
        pretrain={
            "bert": tiny_bert(matrix={"model.layers": [1, 2]}, seeds=[0, 1]),
            "gpt": gpt,
            "more": gpt | {"model": {"checkpoint": "gpt"}, "tokenizer": None, "grid": {}},
        },
        finetune={
            "reviews": {
                "benchmark": "glue", "models": "bert", "custom_tasks": {"mine": task}, "steps": 2,
                "max_eval_examples": 9, "grid": {"learning_rate": [1e-3, 1e-2]},
            }
        },
        evaluate={
            "lm": {"benchmark": "lm", "dataset": "text", "max_examples": 3, "models": gpts},
            "chat": chat,
        },
        report={"plots": False, "baseline": {"model.layers": 1}},
    )  # fmt: skip
    made.run()
    return made


@pytest.fixture
def results(project):
    return makelm.load_results(project.workdir)


def test_frames_are_the_files(project, results):
    files = project.workdir / "results"
    for frame, name in ((results.runs, "runs"), (results.tables["bert"], "bert")):
        read = pd.read_csv(files / f"{name}.csv", dtype={"key": str})
        numbers = (
            read.select_dtypes("number")
            .dropna(axis=1, how="all")
            .columns.drop("difference_seeds", errors="ignore")
        )
        assert list(frame) == list(read)
        pd.testing.assert_frame_equal(frame[numbers], read[numbers])
    (compared,) = results.comparisons["bert"].to_dict("records")
    means = results.runs.query("entry == 'bert'").groupby("model.layers").value.mean()
    assert compared["difference"] == pytest.approx(means[2] - means[1])
    assert results.models == {one.name: one.resolve() for one in (files / "models").iterdir()}


def test_each_row_has_its_model_s_size_and_training(project, results):
    scored = results.runs.query("entry == 'lm' and metric == 'perplexity'")
    assert list(scored.tokens_trained) == [1 * 32, 4 * 32, 8 * 32]
    (per_token,) = set(scored.flops / scored.tokens_trained)
    assert per_token > 0
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(results.models["gpt"])
    assert set(scored.parameters) == {model.num_parameters()}
    assert (results.runs.query("entry == 'reviews'").tokens_trained > 6 * 8 * 32).all()
    sizes = results.runs.query("entry == 'bert'").parameters.unique()
    table = (project.workdir / "results" / "bert.md").read_text()
    assert len(sizes) == 2
    assert all(f"{size:,.0f}" in table for size in sizes)
    assert "parameters" not in (project.workdir / "results" / "lm.md").read_text()


def test_examples_have_ids_label_names_and_probabilities(results):
    rows = results.examples("reviews", pretrain_seed=0)
    assert len(rows) == 2 * 9
    assert all(REVIEWS[row.id] == (row.text, row.label) for row in rows.itertuples())
    likelier = (rows["p(good)"] > rows["p(bad)"]).map({True: "good", False: "bad"})
    assert list(likelier) == list(rows.prediction)
    assert list(rows["p(good)"] + rows["p(bad)"]) == pytest.approx([1] * 18, abs=1e-5)
    assert rows.pivot(index="id", columns="model.layers", values="prediction").shape == (9, 2)
    answers = results.examples("chat")
    assert dict(zip(answers.id, answers.prompt, strict=True)) == {
        f"q{n}": f"the cat {n} " for n in range(4)
    }


def test_curves_end_on_the_table_s_score(results):
    curve = results.curves("more").dropna(subset="validation_loss")
    assert curve.validation_loss.iloc[-1] == pytest.approx(results.tables["more"]["mean"][0])
    assert set(results.curves("gpt", weight_decay=1).weight_decay) == {1}


def test_a_slip_names_the_nearest(results):
    with pytest.raises(makelm.UserError, match="Did you mean 'reviews'"):
        results.examples("review")
    with pytest.raises(makelm.UserError, match="Did you mean 'pretrain_seed'"):
        results.curves("bert", pretrain_sed=0)
    with pytest.raises(makelm.UserError, match="pretrain_seed=7"):
        results.curves("bert", pretrain_seed=7)


def test_a_workdir_opens_elsewhere_without_its_study(project, results, tmp_path):
    shutil.copytree(project.workdir, tmp_path / "moved", symlinks=True)
    shutil.rmtree(tmp_path / "moved" / "store" / "studies")
    pd.testing.assert_frame_equal(makelm.load_results(tmp_path / "moved").runs, results.runs)
