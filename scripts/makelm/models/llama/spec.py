from makelm.planning.architectures import ArchitectureSpec, Region

_TYPES = ("llama", "mistral", "qwen2")
_PLAN = (
    Region(("q_proj", "k_proj", "v_proj"), "o_proj"),
    Region(("gate_proj", "up_proj"), "down_proj"),
)

SPEC = ArchitectureSpec(
    model_types=_TYPES,
    head="causal LM",
    positions="rotary",
    gated=True,
    biases=False,
    tied_embeddings=False,
    dropout={"attention_dropout": 0.0},
    scaled_weights=("o_proj.weight", "down_proj.weight"),
    fast_path="makelm.models.llama.fast_path:LlamaPath",
    tensor_plans=dict.fromkeys(_TYPES, _PLAN),
)
