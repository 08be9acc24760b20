from makelm.planning.architectures import ArchitectureSpec, Region

_PLAN = (
    Region(("c_attn",), "c_proj", ("num_heads", "split_size"), fused=3),
    Region(("c_fc",), "c_proj"),
)

SPEC = ArchitectureSpec(
    model_types=("gpt2",),
    head="causal LM",
    dropout={
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "summary_first_dropout": 0.1,
    },
    fused={"attn.c_attn": 3},
    fast_path="makelm.models.gpt2.fast_path:Gpt2Path",
    tensor_plans={"gpt2": _PLAN},
)
