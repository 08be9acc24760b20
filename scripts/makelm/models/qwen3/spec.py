from makelm.planning.architectures import ArchitectureSpec

# No tensor plan: the norms of queries and keys are shared by all heads.
SPEC = ArchitectureSpec(
    model_types=("qwen3",),
    head="causal LM",
    positions="rotary",
    head_width=128,
    gated=True,
    biases=False,
    tied_embeddings=False,
    dropout={"attention_dropout": 0.0},
    fast_path="makelm.models.llama.fast_path:LlamaPath",
)
