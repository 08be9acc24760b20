"""What can't work is refused at planning, or right after the download that shows it."""

import copy
import json
from types import SimpleNamespace

import psutil
import pytest
from support.gpt import tiny_gpt, tiny_lm
from support.instructions import DATASETS, tiny_model, tiny_ni, tiny_sft
from support.studies import Project, tiny_bert, tiny_glue
from support.vaes import tiny_scoring, tiny_vae, vae_project

from makelm.errors import UserError
from makelm.launch.config_checks import check_model_configs
from makelm.launch.jobs import Capacity, make_jobs
from makelm.launch.memory_limits import enforce_memory_limits, memory_problems
from makelm.launch.profile import read_profile
from makelm.launch.snakemake.failed_steps import FailedSteps
from makelm.planning.model_checks import enforce
from makelm.planning.model_files import count_parameters
from makelm.workdir.estimate import estimate_cost

# 16 layers of 12 * 1024**2 weights: 201 million, or 3.22 GB in training with AdamW.
LARGE = {"layers": 16, "hidden_size": 1024}


@pytest.fixture(autouse=True)
def machine_of_2_gb(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2 * 10**9))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))


def profile_with(folder, executor="local", **resources):
    (folder / "config.yaml").write_text(json.dumps({"executor": executor}))
    (folder / "makelm.yaml").write_text(json.dumps({"resources": {"default": resources}}))
    return read_profile(folder)


@pytest.mark.parametrize(
    ("entry", "executor", "resources", "message"),
    [
        ({}, "local", {}, "201M parameters takes at least 3.22 GB .* this machine has 2 GB"),
        ({"optimizer": "sgd"}, "local", {}, None),
        ({}, "local", {"engine": "zero3", "ranks_per_node": 2}, None),
        ({}, "local", {"engine": "zero3", "ranks_per_node": 4}, "at least 3.22 GB"),
        ({}, "local", {"gpus": 1}, "at least 3.22 GB .* the GPU has 1.07 GB. Use 'engine: zero3'"),
        ({}, "slurm", {"memory": "3GB"}, None),
        ({}, "slurm", {"memory": "2GB"}, "the job has 2.15 GB. Raise 'memory'"),
        ({}, "pjm", {"memory": "2GB"}, None),  # It is asked for whole nodes, and for no memory.
    ],
)
def test_weights_that_cannot_fit(tmp_path, monkeypatch, entry, executor, resources, message):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 1024\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    plan = Project(tmp_path, pretrain={"bert": tiny_bert(model=LARGE, **entry)}).plan()
    profile = profile_with(tmp_path, executor, **resources)
    assert len(list(memory_problems(plan, profile))) == bool(message)
    if message:
        with pytest.raises(UserError, match=message):
            enforce_memory_limits(plan, profile)


def test_data_can_be_prepared_on_a_machine_too_small_for_the_training(tmp_path):
    huge = tiny_bert(model={"layers": 1000, "hidden_size": 16384})
    project = Project(tmp_path, pretrain={"bert": huge}, finetune={"glue": tiny_glue()})
    done = project.makelm("run", "--", "--until", "finetune_glue", expect=2)
    assert "at any micro-batch size" in done.stderr
    project.makelm("run", "--", "--until", "train_tokenizer")
    assert [one["kind"] for one in project.manifests().values()] == ["tokenizer"]


def test_other_copies_of_the_weights_are_not_counted(tmp_path):
    def write(name, size):
        header = json.dumps({"w": {"shape": [size]}}).encode()
        (tmp_path / name).write_bytes(len(header).to_bytes(8, "little") + header)

    write("consolidated.safetensors", 30)  # As in Mistral's repositories.
    assert count_parameters(tmp_path) == 30
    write("model-00001-of-00002.safetensors", 10)
    write("model-00002-of-00002.safetensors", 20)
    assert count_parameters(tmp_path) == 30
    write("model.safetensors", 30)
    write("model.fp16.safetensors", 30)
    assert count_parameters(tmp_path) == 30


def test_a_download_that_is_too_large_fails_only_the_steps_that_it_is_too_large_for(tmp_path):
    hub_model = {"models": ["hf://someone/gpt"]}
    project = Project(
        tmp_path, datasets=DATASETS, finetune={"tuned": tiny_sft(**hub_model)},
        evaluate={"lm": tiny_lm(window=16, **hub_model)},
    )  # fmt: skip
    plan, folder = project.plan(), tmp_path / tiny_model(tmp_path / "gpt", "gpt2")
    profile = profile_with(tmp_path, "slurm", memory="1MB")
    enforce_memory_limits(plan, profile)
    jobs = make_jobs(plan, profile, Capacity(1, is_cluster=True))
    (download,) = (job for job in jobs if job.checks)
    header = json.dumps({"w": {"shape": [100_000]}}).encode()  # 0.4 MB, and 1.6 MB to tune.
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    failures = []
    for key, needs in download.checks.items():
        for need in needs:
            try:
                enforce(need, folder)
            except UserError as error:
                failures.append({"key": key, "place": need.place, "message": str(error)})
    assert [one["message"][:43] for one in failures] == [
        "entry 'tuned': a model of 100k parameters t"
    ]

    given_up = FailedSteps(plan.store)
    given_up.give_up(download, failures)
    left = {step.kind.name for job in jobs for step in given_up.runnable(job)}
    assert {"lm", "report"} <= left and not {"sft_trial", "sft_answers", "sft_score"} & left


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (tiny_gpt({"config": {"n_inner": 8, "activation_function": "rellu"}}),
         r"study.yaml:\d+: pretrain.one.model: .* with activation_function: 'rellu' \(KeyError"),
        (tiny_gpt({"config": {"n_innner": 8}}), "no field 'n_innner'. Did you mean 'n_inner'"),
        (tiny_gpt({"type": "llama", "config": {"rms_norm_eps": "tiny"}}), "rms_norm_eps: 'tiny'"),
        (tiny_bert(model={"size": "tiny", "config": {"hidden_act": 3}}), "hidden_act: 3"),
        (tiny_vae(model={"size": "tiny", "decoder_config": {"n_head": 7}}),
         "'gpt2' with n_head: 7"),
        (tiny_gpt({"type": "gptj"}), "can't run a 'gptj' of this shape .*'model.config'"),
        (tiny_bert(model={"type": "mobilebert", "layers": 1, "hidden_size": 32}), "'mobilebert'"),
        (tiny_gpt(model=None) | {"tokenizer": None, "model": {
            "checkpoint": "./saved", "config": {"activation_function": "rellu"}}}, "'rellu'"),
    ],
)  # fmt: skip
def test_a_model_config_that_cannot_be_built(tmp_path, entry, message):
    tiny_model(tmp_path / "saved", "gpt2")
    with pytest.raises(UserError, match=message):
        check_model_configs(vae_project(tmp_path, pretrain={"one": entry}).plan())


def test_a_vocabulary_smaller_than_the_tokenizer_is_refused(tmp_path):
    project = Project(tmp_path, pretrain={"gpt": tiny_gpt({"config": {"vocab_size": 100}})})
    check_model_configs(project.plan())
    with pytest.raises(UserError, match=r"vocab_size is 100, and the tokenizer has 3\d\d entries"):
        project.run()


@pytest.mark.parametrize("models", [["bert/snapshots"], ["bert"] * 300])
def test_too_many_trials_are_refused_before_they_are_expanded(tmp_path, models):
    bert = tiny_bert(steps=1000, snapshots=list(range(1, 301)))
    glue = tiny_glue(models=models, seeds=list(range(40)))
    del glue["tasks"]
    with pytest.raises(UserError, match="108,001 trials, 108,000 of them here"):
        Project(tmp_path, pretrain={"bert": bert}, finetune={"glue": glue}).plan()


@pytest.mark.parametrize("width", [128.0, "128"])
def test_a_width_gives_the_same_model_however_it_is_written(tmp_path, width):
    def keys(hidden_size):
        bert = tiny_bert(model={"layers": 1, "hidden_size": hidden_size, "heads": 2})
        return list(Project(tmp_path, pretrain={"bert": bert}).plan().todo)[:-1]

    assert keys(width) == keys(128)


def numbers_in(settings, path=()):
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from numbers_in(value, (*path, name))
        elif value is None or type(value) in (int, float):
            yield (*path, name)


def test_no_huge_number_ends_in_a_traceback(tmp_path):
    project = vae_project(
        tmp_path, datasets=DATASETS,
        pretrain={"bert": tiny_bert(), "gpt": tiny_gpt(), "vae": tiny_vae()},
        finetune={"glue": tiny_glue(), "ni": tiny_ni(models="gpt"), "sft": tiny_sft(models="gpt")},
        evaluate={"lm": tiny_lm(), "elbo": tiny_scoring()},
    )  # fmt: skip
    study, profile, tried = project.study, read_profile(None), set()
    for step in project.plan().todo.values():
        section = next((name for name in study if step.entry in study[name]), None)
        for path in numbers_in(step.settings) if step.kind.distributed else ():
            for huge in (10**400, 10**39, 1e308) if path not in tried else ():
                project.study = copy.deepcopy(study)
                place = project.study[section][step.entry]
                if path[0] in ("epochs", "tokens", "hours"):
                    place.pop("steps", None)
                for name in path[:-1]:
                    place = place.setdefault(name, {})
                place[path[-1]] = huge
                try:
                    estimate_cost(plan := project.plan(), profile)
                    list(memory_problems(plan, profile))
                except UserError:
                    pass
            tried.add(path)
    assert len(tried) > 50
