"""A user's own benchmark and objective: their numbers, their keys and their mistakes."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.gpt import tiny_gpt, tiny_lm
from support.own_models import write_own_models
from support.studies import ROOT, Project, tiny_bert

from makelm import UserError
from makelm.cli.main import main
from makelm.launch.config_checks import check_model_configs
from makelm.metrics.scores import read_examples

PAIRS = {"benchmark": "pairs.py:MinimalPairs", "dataset": "pairs.csv", "models": "gpt"}
PLAIN = """
import makelm
from torch.nn.functional import cross_entropy

class Plain(makelm.Objective):
    base = "%s"

    def loss(self, model, input_ids, targets):
        logits = model(input_ids=input_ids).logits
        return cross_entropy(logits.transpose(1, 2), targets, reduction="none")
"""
LABELS = """
import random
import makelm, numpy

class Labels(makelm.Benchmark):
    columns = ("label",)
    metrics = (makelm.Metric("m", higher_is_better=True, %s),)

    def score(self, model, tokenizer, row):
        drawn = random.random() + numpy.random.random()
        return {"text": row["label"], "id_": int(row["label"]), "drawn": drawn}
"""


def study(folder, **sections):
    shutil.copytree(ROOT / "samples" / "own-code", folder, dirs_exist_ok=True)
    return Project(folder, **{"pretrain": {"gpt": tiny_gpt()}} | sections)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def labels_study(folder, metric):
    (folder / "labels.py").write_text(LABELS % metric)
    lines = (f"{number % 2},{number // 4}\n" for number in range(12))
    (folder / "labels.csv").write_text("label,doc\n" + "".join(lines))
    entry = {"benchmark": "labels.py:Labels", "dataset": "labels.csv", "models": "gpt"}
    return Project(folder, pretrain={"gpt": tiny_gpt(steps=1, seeds=[0, 1])}, evaluate={"m": entry})


def test_a_benchmark_scores_as_plain_transformers_does_and_an_edit_reruns_only_it(tmp_path):
    project = study(tmp_path, evaluate={"pairs": PAIRS | {"batch_size": 5}})
    project.run()
    folder = project.workdir / "results" / "models" / "gpt"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def likelihood(text):
        ids = tokenizer(text, add_special_tokens=False).input_ids
        ids = torch.tensor([[tokenizer.eos_token_id, *ids]])
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    lines = [line.split(",") for line in (tmp_path / "pairs.csv").read_text().splitlines()[1:]]
    margins = [likelihood(good) - likelihood(bad) for _, good, bad in lines]
    values = {row["metric"]: float(row["value"]) for row in project.rows(entry="pairs")}
    assert values["margin"] == pytest.approx(sum(margins) / 12, abs=1e-4)
    assert values["preferred"] == pytest.approx(100 * sum(one > 0 for one in margins) / 12)
    kept = (project.workdir / "results/runs/pairs-pretrain_seed=0/examples-test.jsonl").read_text()
    assert [json.loads(line)["id"] for line in kept.splitlines()] == [line[0] for line in lines]

    (tmp_path / "helper.py").write_text("SCALE = 1\n")
    edit(tmp_path / "pairs.py", "import makelm", "import makelm\nimport helper")
    project.run()
    for name in ("helper.py", "pairs.csv"):
        edit(tmp_path / name, "1", "2" if name == "helper.py" else "01")
        assert {step.kind.name for step in project.run()} == {"own_benchmark", "report"}


def test_all_models_meet_the_same_random_numbers_and_a_group_comes_from_the_file(tmp_path):
    project = labels_study(tmp_path, 'columns=("drawn",), group="doc"')
    project.run()
    first, second = (read_examples(run, "test") for run in project.workdir.glob("results/runs/m-*"))
    assert first.get("doc") == [str(number // 4) for number in range(12)]
    assert first["drawn"] == second["drawn"] and len(set(first["drawn"])) == 12


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        ('aggregate="accuracy", columns=("text", "id_")', "line 2: .*the text '0' as 'text'"),
        ('aggregate="f1", columns=("text", "text")', "line 2: .*the text '0' as 'text'"),
        ('aggregate="spearmanr", columns=("id_", "text")', "line 2: .*the text '0' as 'text'"),
        ('columns=("drawn",), group="dok"', "line 2: .*no 'dok'.*'doc'"),
        ('aggregate="accuracy", columns=("id_", "id_"), group="doc"', "can't have a 'group'"),
    ],
)
def test_a_metric_that_would_be_silently_wrong_is_refused(tmp_path, metric, said):
    with pytest.raises(UserError, match=said):
        check_model_configs(labels_study(tmp_path, metric).plan())


def test_accuracy_compares_two_texts(tmp_path):
    project = labels_study(tmp_path, 'aggregate="accuracy", columns=("text", "text")')
    project.run()
    assert [float(row["value"]) for row in project.rows(entry="m")] == [1, 1]


@pytest.mark.parametrize("base", ["clm", "mlm"])
def test_plain_cross_entropy_trains_as_the_base_does_in_any_micro_batches(tmp_path, base):
    usual = (tiny_gpt if base == "clm" else tiny_bert)(steps=3, optimizer="sgd", learning_rate=0.5)
    usual["model"] = {**usual["model"], "dropout": 0}
    (tmp_path / "plain.py").write_text(PLAIN % base)
    entries = {"usual": usual, "own": usual | {"objective": "plain.py:Plain"}}
    project = Project(tmp_path, pretrain=entries)
    project.run(micro_batch_size=3)
    models = project.workdir / "results" / "models"
    usual, own = (load_file(models / name / "model.safetensors") for name in entries)
    torch.testing.assert_close(own, usual, atol=1e-5, rtol=1e-4)


def test_an_objective_s_setting_changes_its_training_and_not_its_held_out_examples(tmp_path):
    entry = tiny_gpt(objective="z_loss.py:ZLoss", matrix={"z_weight": [0, 1]})
    project = study(tmp_path, pretrain={"gpt": entry})
    project.run()
    first, second = (one["result"]["scores"][0] for one in project.manifests("pretrain").values())
    assert first["fingerprint"] == second["fingerprint"]
    assert first["value"] != second["value"]


def test_what_follows_a_model_with_uncounted_flops_still_plans(tmp_path, capsys):
    entry = tiny_gpt({"type": "code/same.py:Gpt"}, objective="z_loss.py:ZLoss", steps=1)
    project = study(tmp_path, pretrain={"gpt": entry})
    write_own_models(project.folder / "code")
    project.run()
    project.study["evaluate"] = {"lm": tiny_lm()}
    assert main(["plan", str(project.save()), "--workdir", str(project.workdir)]) == 0
    assert "can't be counted" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("pairs.py", ".logits", ".logit", r"pairs.py:24: AttributeError.*\n.*logit\[0"),
        ("pairs.py", "import torch", "import torch; 1 / 0", "pairs.py:1: ZeroDivisionError"),
        ("pairs.py", '"margin": good', '"margn": good', "line 2: .*no 'margin'.*'margn'"),
        ("pairs.py", "good - bad}", "good / 0}", "line 2: .*finite"),
        ("pairs.py", "makelm.Benchmark", "object", "derive MinimalPairs from makelm.Benchmark"),
        ("pairs.py", "def score", "def scores", "give MinimalPairs the method 'score'"),
        ("pairs.py", "scale=100", 'aggregate="ratio"', "'ratio' takes 2 'columns'"),
        ("pairs.py", "per_token: bool", "models: bool", "a field 'models'"),
        ("pairs.csv", "id,good", "id,god", "column 'good' nowhere. Did you mean 'god'"),
        ("pairs.csv", "A man are reading.", "", "line 2: 'bad' is empty"),
        ("z_loss.py", ".square()", ".sqare()", "z_loss.py:13: AttributeError"),
        ("z_loss.py", '"z": z}', '"z": z.mean()}', "a loss for each position or row"),
        ("z_loss.py", ".float()", ".detach()", "no gradient"),
        ("z_loss.py", '"clm"', '"vae"', "'vae' can't be the base"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, file, old, new, said):
    pretrain = {"gpt": tiny_gpt(objective="z_loss.py:ZLoss")}
    project = study(tmp_path, pretrain=pretrain, evaluate={"pairs": PAIRS})
    edit(tmp_path / file, old, new)
    with pytest.raises(UserError, match=said):
        check_model_configs(project.plan())


def test_a_mistake_that_only_the_real_run_meets_is_shown_by_its_line(tmp_path):
    project = study(tmp_path, evaluate={"pairs": PAIRS})
    edit(tmp_path / "pairs.py", "    columns =", "    dry_run = False\n    columns =")
    edit(tmp_path / "pairs.py", ".logits", ".logit")
    check_model_configs(project.plan())
    with pytest.raises(UserError, match=r"pairs.py:25: AttributeError"):
        project.run()
