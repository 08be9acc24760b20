from makelm.planning.architectures import ArchitectureSpec, Region

_PLAN = (
    Region(("q", "k", "v"), "o", ("n_heads", "inner_dim")),
    Region(("wi",), "wo"),
    Region(("wi_0", "wi_1"), "wo"),
)

SPEC = ArchitectureSpec(
    model_types=("t5", "mt5", "umt5"),
    positions="relative",
    overflows_in_fp16=True,
    fast_path="makelm.models.t5.fast_path:T5Path",
    tensor_plans={"t5": _PLAN, "mt5": _PLAN},
)
