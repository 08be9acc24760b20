from makelm.planning.architectures import ArchitectureSpec

SPEC = ArchitectureSpec(
    model_types=("modernbert",),
    head="masked LM",
    positions="rotary",
    gated=True,
    biases=False,
    fused={"attn.Wqkv": 3, "mlp.Wi": 2},
    fast_path="makelm.models.modernbert.fast_path:ModernBertPath",
)
