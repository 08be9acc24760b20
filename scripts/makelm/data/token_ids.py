"""Opens a step's token ids: our own shards, or a user's Megatron pair once it has been checked."""

from pathlib import Path
from typing import Any

from makelm.data.megatron import MegatronReader
from makelm.data.token_stream import TokenStream, shard_prefixes
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.store.context import StepContext


def check_pair(context: StepContext) -> dict[str, Any]:
    reader = MegatronReader(_prefix(context, "pair"))
    reader.check(load_tokenizer(context.paths["tokenizer"]).vocab_size)
    counts = {"documents": reader.num_documents, "sequences": reader.num_sequences}
    return {"train": {**counts, "tokens": reader.num_tokens}}


def is_pair(context: StepContext, role: str) -> bool:
    return f"megatron.{role}" in context.paths


def open_stream(context: StepContext, role: str, split: str = "train") -> TokenStream:
    """One split of the shards, or the whole of a pair."""
    if is_pair(context, role):
        return TokenStream([_prefix(context, f"megatron.{role}")])
    return TokenStream(shard_prefixes(context.paths[role], split))


def _prefix(context: StepContext, role: str) -> Path:
    return context.local_files[role][0].with_suffix("")
