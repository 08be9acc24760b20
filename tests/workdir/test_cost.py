"""Estimates of tokens, device-hours and disk. Clocks are set by hand, so nothing here is timed."""

import json

import numpy
import pytest
import yaml
from support.gpt import tiny_gpt, tiny_lm
from support.instructions import DATASETS, scored_sft, tiny_model, tiny_ni, tiny_sft
from support.studies import ROOT, Project, tiny_bert, tiny_glue
from support.vaes import tiny_scoring, tiny_vae, vae_project

from makelm.data.megatron import write_megatron
from makelm.launch.profile import read_profile
from makelm.planning.graph import build_graph
from makelm.store.execute import Executor
from makelm.store.plan import make_plan
from makelm.store.store import Store
from makelm.workdir.estimate import estimate_cost
from makelm.workdir.garbage import size_of


def estimates(project, stage, **settings):
    folder = project.folder / "profile"
    folder.mkdir(exist_ok=True)
    (folder / "makelm.yaml").write_text(yaml.safe_dump(settings))
    plan = project.plan()
    steps = estimate_cost(plan, read_profile(folder)).steps
    return [steps[key] for key, step in plan.todo.items() if step.kind.stage == stage]


def set_clock(project, train_seconds, seconds, **resources):
    (path,) = project.workdir.glob("store/pretrain/*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["seconds"], manifest["measurements"]["train_seconds"] = seconds, train_seconds
    manifest["resources"] |= resources
    path.write_text(json.dumps(manifest))
    (path.parent / "history.jsonl").unlink()


def test_tokens_and_disk_in_an_empty_workdir_are_near_what_a_run_then_gives(tmp_path):
    wide = {"hidden_size": 64, "layers": 1}
    pretrain = {
        "bert": tiny_bert(model=wide, snapshots=[3]),
        "gpt": tiny_gpt(wide, steps=None, tokens=1024),
        "llama": tiny_gpt(wide | {"type": "llama", "kv_heads": 1}, steps=2),
        "qwen3": tiny_gpt(wide | {"type": "qwen3"}, steps=2),
        "vae": tiny_vae(model=wide, steps=3),
    }
    evaluate = {"lm": tiny_lm(), "latent": tiny_scoring(max_examples=4, importance_samples=2)}
    glue = tiny_glue(steps=None, epochs=0.5)
    project = vae_project(tmp_path, pretrain=pretrain, finetune={"glue": glue}, evaluate=evaluate)
    plan = project.plan()
    guesses = estimate_cost(plan, read_profile(None)).steps
    for step in list(plan.todo.values())[:-1]:
        guess = guesses[step.key]
        assert guess.disk_bytes and bool(guess.device_hours) == step.kind.distributed, step.name
        if step.kind.stage == "evaluate":
            continue
        Executor(plan.store).run(step)
        if step.kind.distributed:
            tokens = plan.store.manifest(step.output()).result["tokens"]
            # Where rows differ in length, the tokens are judged from bytes.
            leeway = 0.6 if step.kind.name in ("vae", "glue_trial") else 0
            assert guess.tokens == pytest.approx(tokens, rel=leeway), step.name
            size = size_of(plan.store.folder(step.output()))
            assert guess.disk_bytes == pytest.approx(size, rel=0.1), step.name


def test_instruction_tuning_is_estimated_by_its_method(tmp_path):
    t5 = tiny_model(tmp_path / "t5", d_model=64, d_kv=16, d_ff=256)
    gpt = tiny_model(tmp_path / "gpt", "gpt2", n_embd=64)
    finetune = {
        "tk": tiny_ni(
            models=[t5], max_source_length=400, matrix={"method": ["all_weights", "lora"]}
        ),
        "own": tiny_sft(models=[gpt], method="lora", lora={"merge": True}),
    }
    evaluate = {"again": scored_sft(models=["own"])}
    project = Project(tmp_path, datasets=DATASETS, finetune=finetune, evaluate=evaluate)
    plan = project.plan()
    guesses = estimate_cost(plan, read_profile(None)).steps
    for step in plan.todo.values():
        guess = guesses[step.key]
        assert guess.disk_bytes and bool(guess.device_hours) == step.kind.distributed, step.name
        if step.kind.stage in ("preprocess", "finetune"):
            Executor(plan.store).run(step)
        if step.kind.stage == "finetune":
            size = size_of(plan.store.folder(step.output()))
            assert guess.disk_bytes == pytest.approx(size, rel=0.2), step.name
    tokens = {manifest["result"]["tokens"] for manifest in project.manifests("finetune").values()}
    for entry in finetune.values():
        entry["steps"] *= 4
    longer = estimates(project, "finetune")
    assert {guess.tokens for guess in longer} == {4 * count for count in tokens}
    assert all(guess.basis.startswith("measured") for guess in longer)


def test_a_run_four_times_as_long_goes_by_the_measured_one(project):
    set_clock(project, train_seconds=100, seconds=110, threads=2)
    (measured,) = project.manifests("pretrain").values()
    project.study["pretrain"]["bert"] |= {"steps": 24, "eval_interval": 2}
    (longer,) = estimates(project, "pretrain")
    assert longer.tokens == 4 * measured["result"]["tokens"]
    assert longer.basis.startswith("measured") and "'bert (pretrain_seed=0)'" in longer.basis
    project.study["pretrain"]["bert"] |= {"steps": 12, "eval_interval": 4}
    # It scores its held-out text as often as the measured run did, so that part doesn't double.
    (twice,) = estimates(project, "pretrain")
    assert 2 * 110 < 3600 * twice.device_hours < 2 * 210
    assert 2 * 410 < 3600 * longer.device_hours < 2 * 560
    for step in project.run():
        if step.kind.stage == "pretrain":
            size = size_of(Store(project.workdir).folder(step.output()))
            assert twice.disk_bytes == pytest.approx(size, rel=0.2)


def test_another_seed_costs_what_the_first_did_less_what_is_done(project):
    set_clock(project, train_seconds=100, seconds=110, threads=2)
    project.study["pretrain"]["bert"]["seeds"] = [1]
    assert estimates(project, "pretrain")[0].device_hours == pytest.approx(2 * 110 / 3600, 0.05)
    tokens = {manifest["result"]["tokens"] for manifest in project.manifests("finetune").values()}
    assert {trial.tokens for trial in estimates(project, "finetune")} == tokens
    folder = project.workdir / "store" / "pretrain" / next(iter(project.plan().todo))
    folder.mkdir()
    (folder / "progress.json").write_text('{"seconds": 75, "seconds_left": 25}')
    assert estimates(project, "pretrain")[0].device_hours == pytest.approx(2 * 35 / 3600, 0.05)


@pytest.mark.parametrize(
    ("dataset", "share"),
    [
        ({}, 1),
        ({"max_documents": 50}, 1 / 4),
        ({"max_documents": 100, "documents": "lines"}, 1 / 8),
    ],
)
def test_an_epoch_of_untokenized_text_goes_by_its_bytes(tmp_path, dataset, share):
    datasets = {"text": {"path": "corpus.txt", **dataset}}
    project = Project(tmp_path, datasets=datasets, pretrain={"b": tiny_bert(steps=None, epochs=2)})
    project.corpus.write_text(project.corpus.read_text().replace(". ", ".\n"))
    tokens = 2 * 0.9 * share * project.corpus.stat().st_size / 4.5
    assert estimates(project, "pretrain")[0].tokens == pytest.approx(tokens, abs=1)


def test_a_megatron_pair_is_judged_by_its_size_and_then_by_its_check(tmp_path):
    with write_megatron(tmp_path / "ids", numpy.dtype("uint16")) as writer:
        writer.add(numpy.full(4000, 7), numpy.full(40, 100))
    entry = tiny_gpt(corpus="ids", tokenizer=tiny_model(tmp_path / "gpt", "gpt2"), steps=None)
    entry |= {"epochs": 2, "split": [9, 1]}
    project = Project(tmp_path, datasets={"ids": {"megatron": "ids"}}, pretrain={"gpt": entry})
    assert estimates(project, "pretrain")[0].tokens == 7200
    Executor(Store(project.workdir)).run(next(iter(project.plan().todo.values())))
    assert estimates(project, "pretrain")[0].tokens == 7200


def test_a_gpu_is_never_judged_by_a_cpu(project):
    shape = {"layers": 12, "hidden_size": 768, "heads": 12, "max_positions": 1024}
    tokenizer = {"train": "bpe", "vocab_size": 50257}
    gpt2 = tiny_gpt(shape, tokenizer=tokenizer, sequence_length=1024, steps=None, tokens=10**10)
    project.study |= {"pretrain": {"gpt": gpt2}, "finetune": {}}
    (guess,) = estimates(project, "pretrain", resources={"pretrain": {"gpus": 8}})
    assert guess.basis == "assumed: 125 TFLOP/s a GPU, 40% of one A100's peak"
    flops = 10**10 * (6 * 123.6e6 + 12 * 12 * 768 * 1024)  # PaLM's formula.
    assert guess.device_hours == pytest.approx(flops / 124.8e12 / 3600, 0.02)
    assert guess.disk_bytes == pytest.approx(4 * 124.4e6, 0.02)
    (guess,) = estimates(project, "pretrain", gpu_type="h100", resources={"default": {"gpus": 1}})
    assert "H100" in guess.basis
    assert "a far smaller model" in estimates(project, "pretrain")[0].basis


def test_a_budget_in_hours_costs_its_hours_on_every_device(project):
    project.study["pretrain"]["bert"] |= {"steps": None, "hours": 2}
    (guess,) = estimates(project, "pretrain", resources={"pretrain": {"gpus": 4, "nodes": 2}})
    assert (guess.device, guess.device_hours) == ("gpu", 16) and guess.tokens > 10**9


def test_a_job_that_shares_a_card_costs_its_share(project):
    shared = {"gpus": 1, "jobs_per_gpu": 4}
    project.study["pretrain"]["bert"] |= {"steps": None, "hours": 2}
    (guess,) = estimates(project, "pretrain", resources={"pretrain": shared})
    assert guess.device_hours == 0.5


def test_what_cannot_be_estimated_is_said_and_never_counted_as_free(project, makelm):
    project.study["finetune"]["glue"]["models"] = ["hf://acme/large", str(project.model("bert"))]
    text = makelm("plan", project.save())
    assert "Not counted: 2 steps, since hf://acme/large is not downloaded yet" in text
    assert "--until download_model" in text
    hours = [trial.device_hours for trial in estimates(project, "finetune")]
    assert hours[:2] == [None, None] and all(hours[2:])
    assert (
        json.loads(makelm("plan", project.config, "--json"))["estimate"]["unestimated_steps"] == 3
    )


def test_plan_refuses_a_profile_that_cannot_run_the_study(project, makelm):
    project.study["pretrain"]["bert"]["steps"] = 7
    estimates(project, "pretrain", resources={"pretrain": {"nodes": 2}})
    (project.folder / "profile" / "config.yaml").write_text("cores: 1\n")
    text = makelm("plan", project.config, "--profile", project.folder / "profile", expect=2)
    assert "would get 2 nodes" in text


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_every_step_of_a_recipe_gets_an_estimate_or_a_reason(recipe, tmp_path):
    plan = make_plan(build_graph(recipe, tmp_path), Store(tmp_path))
    for guess in estimate_cost(plan, read_profile(None)).steps.values():
        assert guess.disk_bytes or guess.basis


def test_planning_makes_no_workdir(tmp_path):
    project = Project(tmp_path, pretrain={"bert": tiny_bert()})
    assert "Speed assumed: 40 GFLOP/s a core" in project.makelm("plan").stdout
    assert not project.workdir.exists()
