"""Resources that a step can't run with are refused at planning, with the hint."""

import json
from dataclasses import replace

import pytest
from support.gpt import tiny_gpt, tiny_lm
from support.studies import Project, tiny_bert, tiny_glue

from makelm.config.deepspeed_settings import deepspeed_settings
from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.planning.parallelism import check_parallelism
from makelm.planning.steps import Local

TWO, FOUR = {"ranks_per_node": 2}, {"ranks_per_node": 4}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
ZERO = TWO | {"engine": "zero2"}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    pretrain = {
        "bert": tiny_bert(),
        "gpt": tiny_gpt(),
        "lamb": tiny_gpt(optimizer="lamb"),
        "half": tiny_gpt(precision="fp16"),
        "grouped": tiny_gpt({"type": "llama", "kv_heads": 1}),
        "odd": tiny_gpt({"intermediate_size": 33}),
        "opt": tiny_gpt({"type": "opt"}),
    }
    finetune = {"on_bert": tiny_glue(), "on_gpt": tiny_glue(models=["gpt"])}
    folder = tmp_path_factory.mktemp("refusals")
    project = Project(folder, pretrain=pretrain, finetune=finetune, evaluate={"lm": tiny_lm()})
    return project.plan().graph.steps


def step_of(steps, entry):
    return next(step for step in steps.values() if step.entry == entry and step.kind.distributed)


@pytest.mark.parametrize(
    ("entry", "resources", "message"),
    [
        ("gpt", TENSOR, "takes 2 processes .* the job has 1"),
        ("gpt", TWO | TENSOR | PIPELINE, "a multiple of 4"),
        ("gpt", FOUR | {"tensor_parallel_size": 4}, "can't share the model's 2 heads"),
        ("grouped", TWO | TENSOR, "1 key and value heads"),
        ("odd", TWO | TENSOR, "33 feed-forward units"),
        ("gpt", FOUR | {"pipeline_parallel_size": 4}, "2 layers make no 4 stages"),
        ("opt", TWO | PIPELINE, "not for opt"),
        ("bert", TWO | TENSOR, "not for 'objective: mlm'"),
        ("on_bert", TWO | TENSOR, "not for bert"),
        ("on_gpt", TWO | PIPELINE, "is for pretraining a causal LM"),
        ("gpt", ZERO | TENSOR, "ZeRO doesn't combine"),
        ("lamb", ZERO, "lamb would see only a part"),
        ("lamb", TWO | TENSOR, "lamb would see only a part"),
        ("half", ZERO, "no fp16 on a CPU"),
        ("gpt", ZERO | {"compile": True}, "'compile' is for one process or DDP"),
        ("gpt", {"offload": True}, "'offload' needs ZeRO"),
        ("lm", FOUR | {"gpus": 2}, "each process takes one GPU"),
    ],
)
def test_what_cannot_work_is_refused(steps, entry, resources, message):
    with pytest.raises(UserError, match=f"^'{entry}.*{message}"):
        check_parallelism(step_of(steps, entry), Resources(**resources), steps)


@pytest.mark.parametrize(
    ("entry", "resources"),
    [
        ("gpt", {"nodes": 2, "gpus": 4} | TENSOR | PIPELINE),
        ("on_gpt", TWO | TENSOR),
        ("lamb", TWO | PIPELINE),
        ("lamb", {"engine": "zero2"}),
        ("lm", TENSOR | {"engine": "zero3"}),
    ],
)
def test_what_can_work_is_not(steps, entry, resources):
    assert check_parallelism(step_of(steps, entry), Resources(**resources), steps) is None


def test_a_model_folder_and_the_method_are_checked_too(steps, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", "num_heads": 3}))
    step = replace(step_of(steps, "on_gpt"), inputs={"model": Local(str(tmp_path), (), (), "", 0)})
    with pytest.raises(UserError, match="3 heads"):
        check_parallelism(step, Resources(**TWO | TENSOR))
    with pytest.raises(UserError, match="needs the method all_weights, not lora"):
        adapted = replace(step, settings=step.settings | {"method": "lora"})
        check_parallelism(adapted, Resources(**TWO | TENSOR))


def own(tmp_path, content, **resources):
    path = tmp_path / "ds.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return deepspeed_settings(Resources(deepspeed_config=str(path), **resources))


def test_a_json_gives_zero_settings_and_never_the_studys(tmp_path, caplog):
    zero = {"stage": 3, "reduce_bucket_size": 2e8, "sub_group_size": "auto"}
    content = {"zero_optimization": zero, "gradient_clipping": 5, "train_batch_size": "auto"}
    host = {"device": "cpu", "pin_memory": True}
    assert own(tmp_path, "\ufeff" + json.dumps(content), offload=True) == {
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 2e8,
            "offload_optimizer": host,
            "offload_param": host,
        }
    }
    assert "ds.json: gradient_clipping: ignored" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"fp16": {},\n}', "ds.json:3: not valid JSON"),
        ("[]", "expected an object"),
        ({"zero_optimisation": {}}, "Did you mean 'zero_optimization'"),
        ({"zero_optimization": {"stage": 0}}, "no ZeRO stage"),
        ({"zero_optimization": {"stage": 3}}, "has stage 3, and the profile zero2"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "would change the study's"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "compiled parts"),
    ],
)
def test_a_json_that_cannot_be_followed_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        own(tmp_path, content, engine="zero2")
