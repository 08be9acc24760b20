"""Muon against torch's own, on fused and transposed matrices, and the presets that use it."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from support.gpt import tiny_gpt
from support.studies import Project, tiny_bert, tiny_glue

from makelm import UserError
from makelm.config.resources import Resources
from makelm.config.training import Training
from makelm.models.fast_paths import EncoderPath, fast_path
from makelm.objectives.mlm.steps import MaskedLm
from makelm.planning.architectures import built_in_types
from makelm.planning.parallelism import check_parallelism
from makelm.training.causal_lm import CausalLm
from makelm.training.optimizers import make_optimizer


def test_each_of_gpt2_s_projections_moves_as_under_torch_s_muon_and_the_rest_as_under_adamw():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50, n_positions=8)
    module = CausalLm(transformers.GPT2LMHeadModel(config))
    ours = make_optimizer(
        module, Training(steps=1, optimizer="muon", learning_rate=0.01, weight_decay=0.1)
    )

    def pieces(name, values):
        return (
            [part.T for part in values.chunk(3, 1)] if name.endswith("c_attn.weight") else [values]
        )

    named = dict(module.named_parameters())
    starts = copy.deepcopy(named)
    twins = {
        n: [one.detach().clone().contiguous() for one in pieces(n, p)] for n, p in named.items()
    }
    hidden = [name for name, one in named.items() if ".h." in name and one.ndim == 2]
    others = [
        {"params": twins[n], "weight_decay": 0.1 * (p.ndim > 1)}
        for n, p in named.items()
        if n not in hidden
    ]
    references = (
        torch.optim.Muon(
            [t for n in hidden for t in twins[n]], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(others, 0.01),
    )
    for _ in range(3):
        for name, parameter in named.items():
            parameter.grad = torch.randn_like(parameter)
            for twin, gradient in zip(twins[name], pieces(name, parameter.grad), strict=True):
                twin.grad = gradient.clone().contiguous()
        for optimizer in (ours, *references):
            optimizer.step()
    for name, parameter in named.items():
        for own, start, twin in zip(
            pieces(name, parameter), pieces(name, starts[name]), twins[name], strict=True
        ):
            # torch iterates in bf16.
            assert (own - twin).norm() <= (0.05 if name in hidden else 1e-5) * (
                twin - start
            ).norm(), name


def test_rates_follow_each_role_and_the_width():
    config = transformers.LlamaConfig(
        num_hidden_layers=1,
        hidden_size=64,
        num_attention_heads=2,
        intermediate_size=8,
        vocab_size=9,
    )
    chosen = {"kind": "muon", "embedding_scale": 10, "vector_scale": 3, "reference_width": 16}
    optimizer = make_optimizer(
        CausalLm(transformers.LlamaForCausalLM(config)), Training(steps=1, optimizer=chosen)
    )
    scales = {group["params"][0].role: group["lr_scale"] for group in optimizer.param_groups}
    assert scales == {"embedding": 10, "matrix": 0.5, "head": 0.25, "vector": 3}
    narrow_embeddings = transformers.ElectraConfig(**config.to_diff_dict(), embedding_size=16)
    module = MaskedLm(transformers.ElectraForMaskedLM(narrow_embeddings))
    groups = make_optimizer(module, Training(steps=1, optimizer=chosen)).param_groups
    assert [group["lr_scale"] for group in groups if group["orthogonalizes"]] == [0.5]


@pytest.mark.parametrize(
    "resources",
    [{"engine": "zero2"}, {"engine": "zero1", "offload": True}, {"tensor_parallel_size": 2}],
)
def test_what_would_cut_its_matrices_is_refused(tmp_path, resources):
    plan = Project(tmp_path, pretrain={"gpt": tiny_gpt(optimizer="muon")}).plan()
    step = next(step for step in plan.todo.values() if step.kind.stage == "pretrain")
    check_parallelism(step, Resources(ranks_per_node=2, engine="zero1"))
    with pytest.raises(UserError, match="muon needs whole matrices"):
        check_parallelism(step, Resources(ranks_per_node=2, **resources))


@pytest.mark.parametrize(
    ("entry", "model", "is_tied"),
    [
        (tiny_gpt, {"type": "gpt2"}, True),
        (tiny_gpt, {"type": "gpt2", "config": {"tie_word_embeddings": False}}, False),
        (tiny_gpt, {"type": "llama"}, False),
        (tiny_gpt, {"type": "qwen3", "config": {"tie_word_embeddings": True}}, True),
        (tiny_bert, {"type": "bert"}, True),
    ],
)
def test_a_rate_for_a_tied_head_is_refused_at_planning(tmp_path, entry, model, is_tied):
    settings = entry(optimizer={"kind": "muon", "head_scale": 2})
    settings["model"] |= model
    refusal = pytest.raises(UserError, match=r"head_scale.*tied")
    with refusal if is_tied else nullcontext():
        Project(tmp_path, pretrain={"model": settings}).plan()


@pytest.mark.parametrize("model_type", [n for n, spec in built_in_types().items() if spec.head])
def test_planning_knows_which_heads_transformers_ties(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    assert built_in_types()[model_type].tied_embeddings == config.tie_word_embeddings


def assert_same_with_gradients(model, fast, plain):
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    weights, direction = list(model.parameters()), torch.randn_like(plain)
    slopes = [torch.autograd.grad(one, weights, direction) for one in (fast, plain)]
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-3)


def test_qwen3_s_fast_path_is_the_stock_model():
    config = transformers.Qwen3Config(
        num_hidden_layers=2, hidden_size=32, num_attention_heads=4, num_key_value_heads=2,
        head_dim=6, intermediate_size=16, vocab_size=40, initializer_range=0.2,
    )  # fmt: skip
    module, ids = CausalLm(transformers.Qwen3ForCausalLM(config)), torch.randint(40, (2, 9))
    assert module.path
    fast = module({"input_ids": ids[:, :-1], "labels": ids[:, 1:]})["loss"]
    assert_same_with_gradients(module.model, fast, 16 * module.model(ids, labels=ids).loss)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernbert_s_fast_path_is_the_stock_model(pooling):
    config = transformers.ModernBertConfig(
        num_hidden_layers=3, hidden_size=16, num_attention_heads=2, intermediate_size=8,
        vocab_size=40, pad_token_id=0, local_attention=4, classifier_pooling=pooling,
        initializer_range=0.2,
    )  # fmt: skip
    ids, positions = torch.randint(1, 40, (2, 12)), torch.tensor([[0, 7], [11, 3]])
    model = transformers.ModernBertForMaskedLM(config)
    states = fast_path(model, EncoderPath).masked_states(model, ids, positions, torch.arange(4))
    plain = model(ids).logits.take_along_dim(positions[..., None], 1).flatten(0, 1)
    assert_same_with_gradients(model, model.decoder(states), plain)
    model = transformers.ModernBertForSequenceClassification(config)
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [3]])).long(),
    }
    fast = fast_path(model, EncoderPath).classify(model, inputs)
    assert_same_with_gradients(model, fast, model(**inputs).logits)


def test_the_presets_learn_load_anywhere_and_yield_to_what_is_given(tmp_path):
    modern = {"preset": "modern", "model": {"layers": 1}, "steps": 24}
    gpt, bert = tiny_gpt() | modern, tiny_bert() | modern
    adamw = gpt | {"optimizer": "adamw", "steps": 1, "model": {"layers": 2, "heads": 4}}
    project = Project(
        tmp_path,
        pretrain={"gpt": gpt, "bert": bert, "adamw": adamw},
        finetune={"glue": tiny_glue()},
    )
    project.run()
    runs = {one["name"].split()[0]: one for one in project.manifests("pretrain").values()}
    for name, model_type in (("gpt", "qwen3"), ("bert", "modernbert")):
        assert (
            runs[name]["result"]["scores"][0]["value"] < 0.8 * runs[name]["result"]["initial_loss"]
        )
        assert runs[name]["settings"]["optimizer"]["kind"] == "muon"
        assert (
            transformers.AutoModel.from_pretrained(project.model(name)).config.model_type
            == model_type
        )
    config = transformers.AutoConfig.from_pretrained(project.model("adamw"))
    assert (config.hidden_size, config.head_dim, config.intermediate_size) == (128, 32, 352)
    assert runs["adamw"]["keyed_settings"]["optimizer"] == {
        "kind": "adamw",
        "betas": [0.9, 0.999],
        "eps": 1e-8,
    }


def test_the_preset_takes_a_budget_in_hours_and_its_kinds_in_any_case(tmp_path):
    def settings(**changes):
        entry = tiny_gpt() | {"preset": "modern", "model": {"layers": 1}} | changes
        steps = Project(tmp_path, pretrain={"gpt": entry}).plan().graph.steps.values()
        return next(step.settings for step in steps if step.kind.stage == "pretrain")

    assert settings(optimizer="Muon", schedule="WSD") == settings()
    timed = settings(steps=None, hours=1)["schedule"]
    assert timed == settings()["schedule"] | {"warmup_steps": None}
