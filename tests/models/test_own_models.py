"""`model.type: file.py:Name`: a user's own class runs wherever a stock one does, never skipped."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from support.gpt import tiny_gpt, tiny_lm, tokenizer_of_size
from support.hub_server import HubServer
from support.instructions import tiny_sft, write_jsonl
from support.own_models import FILES, write_own_models
from support.ranks import cases_of, run_together
from support.studies import Project, tiny_bert, tiny_glue

from makelm.cli.main import main
from makelm.config.resources import Resources
from makelm.cost.models import Models
from makelm.cost.nodes import Nodes
from makelm.errors import UserError
from makelm.launch.config_checks import check_model_configs
from makelm.models.folders import load_model
from makelm.models.generation import generate_answers
from makelm.models.new_models import starting_model
from makelm.models.probes import count_flops
from makelm.models.text_models import load_text_model
from makelm.objectives.clm.spec import Clm
from makelm.planning.architectures import built_in_types
from makelm.planning.model_code import trusting
from makelm.planning.parallelism import check_parallelism

ROWS = [{"prompt": f"the cat likes {n}", "completion": "green apples"} for n in range(12)]


def gpt(model_type, **changes):
    dropout = {} if "Conv" in model_type else {"dropout": 0}
    shape = {"type": model_type, "heads": 1, **dropout}
    return tiny_gpt(shape, **{"steps": 3, **changes})


def bert(model_type):
    return tiny_bert(model=tiny_bert()["model"] | {"type": model_type, "dropout": 0}, steps=3)


def project_with(folder, **sections):
    project = Project(folder, **sections, datasets={"rows": {"path": "rows.jsonl"}})
    write_own_models(folder)
    write_jsonl(folder / "rows.jsonl", ROWS)
    return project


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    pretrain = {
        "gpt2": gpt("gpt2"), "same_gpt2": gpt("same.py:Gpt"),
        "llama": gpt("llama"), "same_llama": gpt("same.py:Llama"),
        "bert": bert("bert"), "same_bert": bert("same.py:Bert"),
        "sine": gpt("derived.py:Sine", snapshots=[2]), "sine_bert": bert("derived.py:SineBert"),
        "conv": gpt("conv_lm.py:ConvLm"), "wrapped": bert("same.py:Wrapped"),
        "more": gpt("") | {"model": {"checkpoint": "sine"}, "tokenizer": None},
    }  # fmt: skip
    rows = {"holdout_fraction": 0.3, "steps": 2, "max_new_tokens": 3}
    finetune = {f"glue_{name}": tiny_glue(models=[name], steps=2) for name in pretrain} | {
        "glue_lora": tiny_glue(models=["wrapped"], method="lora", lora={"merge": True}),
        "sft": tiny_sft(models=["conv"], pack_size=48, **rows),
        "lora": tiny_sft(models=["sine"], method="lora", **rows),
        "virtual": tiny_sft(models=["sine"], method="p_tuning", **rows),
    }
    evaluate = {"lm": tiny_lm(models=["sine/snapshots", "conv", "lora"])}
    project = project_with(
        tmp_path_factory.mktemp("own"), pretrain=pretrain, finetune=finetune, evaluate=evaluate
    )
    plan = project.plan()
    check_model_configs(plan)
    nodes = Nodes(plan)
    project.estimated = Models(nodes, {}).of(nodes[step_of(plan, "conv").key])
    project.run()
    return project


def step_of(plan, entry):
    steps = plan.graph.steps.values()
    return next(step for step in steps if step.entry == entry and step.kind.distributed)


def stored(project, entry):
    plan = project.plan()
    step = step_of(plan, entry)
    return plan.store.manifest(step.output()), plan.store.path(step.output("model"))


def test_every_use_of_an_own_model_runs(study):
    assert {row["status"] for row in study.rows()} == {"ok"}
    assert {row["entry"] for row in study.rows()} >= {"more", "glue_conv", "sft", "lora", "lm"}


@pytest.mark.parametrize("stock", ["gpt2", "llama", "bert"])
def test_a_class_that_changes_nothing_equals_the_stock_type(study, stock):
    ours, theirs = (stored(study, name)[0].result for name in (f"same_{stock}", stock))
    assert ours["scores"][0]["value"] == pytest.approx(theirs["scores"][0]["value"], abs=1e-5)
    assert ours["parameters"] == theirs["parameters"]
    weights = []
    for name in (f"glue_same_{stock}", f"glue_{stock}"):
        with trusting([folder := stored(study, name)[1]]):
            model, _ = load_model(transformers.AutoModelForSequenceClassification, folder)
        weights.append(model.eval()(torch.tensor([[5, 6, 7]])).logits)
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("own", "stock"), [("sine", "gpt2"), ("sine_bert", "bert")])
def test_no_fast_path_skips_a_class_with_the_stock_config(study, own, stock):
    ours, theirs = (stored(study, name)[0].result["initial_loss"] for name in (own, stock))
    assert abs(ours - theirs) > 1e-3


def test_flops_and_parameters_are_counted(study):
    own, stock, conv = (stored(study, name)[0] for name in ("same_gpt2", "gpt2", "conv"))
    name = "model_flops_per_token"
    assert own.measurements[name] == stock.measurements[name]
    assert conv.measurements[name] == 6 * (2 * 16 * 32 * 3 * 34 / 32 + 16 * 384)
    assert study.estimated.parameters == conv.result["parameters"]
    assert study.estimated.shapes[0].counted.training() == conv.measurements[name]


def test_flops_of_an_unknown_kernel_are_not_guessed():
    model = starting_model(Clm(**tiny_gpt()), {}, tokenizer_of_size(100), causal=True)

    class Fourier(type(model)):
        def forward(self, input_ids):
            return torch.fft.fft(super().forward(input_ids).logits)

    assert count_flops(model, 8) and count_flops(Fourier(model.config), 8) is None


_PLAIN = """
import json, sys, torch, transformers
for auto, folder in json.loads(sys.argv[1]):
    transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    for place in (folder, folder + "-again"):
        model = getattr(transformers, auto).from_pretrained(place, trust_remote_code=True)
        model.save_pretrained(place + "-again")
    has_sine = any(type(one).__name__ == "Sine" for one in model.modules())
    logits = model(torch.tensor([[5, 6, 7]])).logits.flatten()[:4].tolist()
    with open(folder + ".json", "w") as file:
        json.dump([has_sine, logits], file)
assert not any(name.startswith("makelm") for name in sys.modules)
"""


@pytest.mark.slow
def test_plain_transformers_loads_a_copy_with_its_code(study, tmp_path, monkeypatch):
    causal, classifier = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
    cases = dict.fromkeys(["more", "conv", "same_llama"], causal)
    cases |= dict.fromkeys(["glue_sine", "glue_conv", "glue_lora"], classifier)
    copies = [
        (auto, str(shutil.copytree(stored(study, name)[1], tmp_path / name, symlinks=True)))
        for name, auto in cases.items()
    ]
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    command = [sys.executable, "-c", _PLAIN, json.dumps(copies)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for name, auto in cases.items():
        line = (tmp_path / f"{name}.json").read_text()
        with trusting([tmp_path / name]):
            model = load_model(getattr(transformers, auto), tmp_path / name)[0]
        ours = model(torch.tensor([[5, 6, 7]])).logits.flatten()[:4].tolist()
        assert json.loads(line) == [name in ("more", "glue_sine"), pytest.approx(ours, abs=1e-6)]


@pytest.mark.parametrize("name", ["conv", "sine"])
def test_answers_in_a_batch_are_the_likeliest_tokens_of_each_row_alone(study, name):
    with trusting([folder := stored(study, name)[1]]):
        text_model = load_text_model(folder)
    prompts, expected = [[9, 20, 31, 42, 53], [77, 78]], []
    for prompt in prompts:
        ids = list(prompt)
        for _ in range(4):
            ids.append(int(text_model.model(torch.tensor([ids])).logits[0, -1].argmax()))
        expected.append(text_model.codec.answer_text(prompt, ids[len(prompt) :]))
    assert generate_answers(text_model, prompts, 4) == expected
    assert (
        generate_answers(text_model, prompts, 4, sampling={"temperature": 9, "top_k": 1})
        == expected
    )
    assert generate_answers(text_model, prompts, 4, sampling={"temperature": 9}) != expected


def test_generate_asks_for_a_flag_outside_the_workdir(study, tmp_path, capsys):
    folder = stored(study, "sine")[1]
    copy = shutil.copytree(folder, tmp_path / "copy")
    rest = ["the cat", "--max-new-tokens", "2", "--workdir", str(study.workdir)]
    assert not main(["generate", str(folder), *rest])
    assert not main(["generate", str(copy), *rest, "--trust-remote-code"])
    first, second = capsys.readouterr().out.split("the cat")[1:]
    assert first == second
    assert main(["generate", str(copy), *rest])
    assert "--trust-remote-code" in capsys.readouterr().err


def test_a_folder_s_code_needs_an_opt_in_and_enters_the_key(study, tmp_path):
    copy = shutil.copytree(stored(study, "sine")[1], tmp_path / "copy")
    project = Project(tmp_path, evaluate={"lm": tiny_lm(models=["copy"])})
    with pytest.raises(UserError, match=r"study.yaml:\d+.*copy: the model needs code of its own"):
        project.plan()
    project.study["trust_remote_code"] = ["copy"]
    project.run()
    code = copy / "modeling_plugin.py"
    code.write_text(code.read_text().replace("FACTOR = 3.0", "FACTOR = 9.0"))
    (before,) = project.rows(metric="loss")
    project.run()
    assert project.rows(metric="loss")[0]["value"] != before["value"]
    code.write_text(code.read_text().replace("FACTOR = 9.0", "FACTOR = None"))
    with pytest.raises(UserError, match=r"modeling_plugin.py/parts/act.py:7: TypeError"):
        project.run()


@pytest.mark.slow
def test_code_from_the_hub_needs_an_opt_in(study, tmp_path):
    files = {path.name: path.read_bytes() for path in stored(study, "conv")[1].iterdir()}
    config = json.loads(files["config.json"])
    config["auto_map"] = {"AutoConfig": "conv.ConvConfig", "AutoModelForCausalLM": "conv.ConvLm"}
    del files["modeling_plugin.py"]
    files |= {"config.json": json.dumps(config).encode(), "conv.py": FILES["conv_lm.py"].encode()}
    project = Project(tmp_path, evaluate={"lm": tiny_lm(models=["hf://org/conv"])})
    with HubServer() as hub:
        hub.add_model("org/conv", files)
        env = os.environ | hub.environment(tmp_path / "cache")
        assert "'trust_remote_code'" in project.makelm("run", expect=2, env=env).stderr
        assert not list(project.workdir.rglob("conv.py"))
        project.study["trust_remote_code"] = ["hf://org/conv"]
        project.makelm("run", env=env)
    assert (
        project.rows(metric="loss")[0]["value"]
        == study.rows(entry="lm", model="conv", metric="loss")[0]["value"]
    )


def test_an_edit_changes_the_keys_of_what_used_it_and_a_move_none(tmp_path):
    pretrain = {"sine": gpt("derived.py:Sine"), "same": gpt("same.py:Gpt")}
    project = project_with(tmp_path, pretrain=pretrain)
    keys = lambda: [step_of(project.plan(), name).key for name in pretrain]  # noqa: E731
    before = keys()
    (tmp_path / "derived.py").rename(tmp_path / "moved.py")
    pretrain["sine"]["model"]["type"] = "moved.py:Sine"
    assert keys() == before
    (tmp_path / "parts/scale.py").write_text("FACTOR = 2.0\n")
    assert [now == then for now, then in zip(keys(), before, strict=True)] == [False, True]


_BUFFER = "self.register_buffer('gain', self.lm_head.weight.new_full([1], 7.0), persistent=False)"


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"self.lm_head(states.mT)": "self.lm_head(stats)"}, r"conv_lm.py:34: NameError"),
        ({"kernel_size: int = 3": "kernel_size: int = 3 // 0"}, r"conv_lm.py:11: ZeroDivision"),
        ({"[..., : input_ids.shape[1]]": "[..., -input_ids.shape[1] :]"}, "sees the tokens"),
        ({"ConvLm(PreTrainedModel)": "ConvLm(nn.Module)"}, "not a model class"),
        ({"self.lm_head(states.mT)": "states.mT"}, "its logits have the shape"),
        (
            {
                "self.post_init()": f"{_BUFFER}; self.post_init()",
                "(states.mT)": "(states.mT) * self.gain",
            },
            "other logits once it is saved",
        ),
    ],
)
def test_a_mistake_is_shown_at_planning(tmp_path, edits, message):
    project = project_with(tmp_path, pretrain={"conv": gpt("conv_lm.py:ConvLm")})
    code = FILES["conv_lm.py"]
    for old, new in edits.items():
        code = code.replace(old, new)
    (tmp_path / "conv_lm.py").write_text(code)
    with pytest.raises(UserError, match=f"study.yaml:.*{message}"):
        check_model_configs(project.plan())


@pytest.mark.parametrize("entry", ["sine", "more"])
@pytest.mark.parametrize("setting", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_model_parallelism_is_refused_at_planning(study, entry, setting):
    plan, resources = study.plan(), Resources(ranks_per_node=2, **{setting: 2})
    with pytest.raises(UserError, match=r"not for (derived.py:Sine|a model with code of its own)"):
        check_parallelism(step_of(plan, entry), resources, plan.graph.steps, plan.store.locate)


@pytest.mark.slow
def test_ddp_and_zero_give_what_one_process_gives(tmp_path):
    pretrain = {"sine": gpt("derived.py:Sine"), "conv": gpt("conv_lm.py:ConvLm")}
    finetune = {f"glue_{name}": tiny_glue(models=[name]) for name in pretrain}
    project = project_with(tmp_path, pretrain=pretrain, finetune=finetune)
    pairs = [
        (case, case.copy(tmp_path / f"{name}-{engine}", engine=engine))
        for name, case in cases_of(project).items()
        for engine in ("ddp", "zero2", "zero3")
    ]
    run_together(tmp_path, 2, [spread for _, spread in pairs])
    for alone, spread in pairs:
        assert spread.losses() == pytest.approx(alone.losses(), abs=1e-4)


def test_an_optimizer_sees_names_and_roles(tmp_path):
    (tmp_path / "spy.py").write_text(
        "import json, torch\nclass Spy(torch.optim.SGD):\n    def __init__(self, groups, lr, to):\n"
        "        super().__init__(groups, lr)\n"
        "        seen = [p for group in self.param_groups for p in group['params']]\n"
        "        labels = {p.param_name: [p.role, p.transposed, p.fused] for p in seen}\n"
        "        with open(to, 'w') as file: json.dump(labels, file)\n"
    )
    optimizer = {"kind": "spy.py:Spy", "options": {"to": str(tmp_path / "seen.json")}}
    model = {"config": {"tie_word_embeddings": False}}
    Project(tmp_path, pretrain={"gpt": tiny_gpt(model, optimizer=optimizer, steps=1)}).run()
    expected = {
        "transformer.wte.weight": ["embedding", False, 1],
        "lm_head.weight": ["head", False, 1],
        "transformer.h.0.attn.c_attn.weight": ["matrix", True, 3],
        "transformer.h.0.attn.c_attn.bias": ["vector", False, 3],
        "transformer.h.1.mlp.c_proj.weight": ["matrix", True, 1],
        "transformer.ln_f.weight": ["vector", False, 1],
    }
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert {name: seen[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "spec"), [one for one in built_in_types().items() if one[1].dropout]
)
def test_a_spec_has_the_defaults_of_transformers(name, spec):
    config = transformers.AutoConfig.for_model(name).to_dict()
    rates = {key: rate for key, rate in config.items() if "drop" in key and rate is not None}
    assert (rates, config["initializer_range"]) == (spec.dropout, 0.02)
