from makelm.planning.architectures import ArchitectureSpec

SPEC = ArchitectureSpec(
    model_types=("bert", "megatron-bert", "roberta"),
    head="masked LM",
    dropout={"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1},
    fast_path="makelm.models.bert.fast_path:BertPath",
)
