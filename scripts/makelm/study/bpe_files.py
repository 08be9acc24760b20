"""A tokenizer given as GPT-2's two BPE files under any names, as Megatron takes it."""

from typing import Annotated, Any

from pydantic import WrapValidator

from makelm.study.builder import Builder
from makelm.study.fan_out import Cell
from makelm.study.settings import Settings
from makelm.study.sources import local_input
from makelm.study.steps import Kind, Stored
from makelm.study.tokenizers import TrainedTokenizer

COPY_TOKENIZER = Kind(
    "bpe_files", "preprocess", 1, "makelm.data.bpe_files:copy_tokenizer", "copy_tokenizer",
    light=True,
)  # fmt: skip


class BpeFiles(Settings):
    vocab_file: str
    """The JSON file that maps tokens to ids, such as `gpt2-vocab.json`."""
    merge_file: str
    """The list of merges, such as `gpt2-merges.txt`."""


def _by_its_keys(value: Any, validate: Any) -> Any:
    # Deciding here keeps the union's other branches out of error messages.
    if not isinstance(value, dict):
        return validate(value)
    are_files = any(str(key).endswith("file") for key in value)
    return (BpeFiles if are_files else TrainedTokenizer).model_validate(value)


AnyTokenizer = Annotated[str | TrainedTokenizer | BpeFiles, WrapValidator(_by_its_keys)]


def add_bpe_files(builder: Builder, cell: Cell[Any], field: str, files: BpeFiles) -> Stored:
    inputs = {
        role: local_input(builder, written, cell.place(field, role)) for role, written in files
    }
    return builder.add(COPY_TOKENIZER, files.vocab_file, {}, inputs).output()
