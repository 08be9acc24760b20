"""Makes a tokenizer folder of GPT-2's two BPE files."""

import shutil
from typing import Any

from tokenizers import models

from makelm.data.tokenizer_files import load_tokenizer
from makelm.errors import UserError
from makelm.store.context import StepContext


def copy_tokenizer(context: StepContext) -> dict[str, Any]:
    vocab, merges = context.paths["vocab_file"], context.paths["merge_file"]
    try:
        models.BPE.from_file(str(vocab), str(merges))
    except Exception as error:  # The Rust side raises plain Exception.
        raise UserError(
            f"{vocab} and {merges} make no BPE tokenizer ({error}). 'vocab_file' is a JSON object "
            "of ids and 'merge_file' has two tokens a line, both in UTF-8 without a BOM."
        ) from None
    shutil.copyfile(vocab, context.folder / "vocab.json")
    shutil.copyfile(merges, context.folder / "merges.txt")
    return {"vocab_size": load_tokenizer(context.folder).vocab_size}
