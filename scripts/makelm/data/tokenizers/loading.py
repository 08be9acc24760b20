"""Loads a tokenizer from a folder, with the ids that `AutoTokenizer` gives."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, models

from makelm.data.tokenizers.plain import BERT_TOKENS, GENERIC_CLASS, ROLES, load_plain_tokenizer
from makelm.errors import UserError
from makelm.files import read_json
from makelm.store.context import StepContext

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

# A tokenizer.json on its own lists special tokens, but not what they are for.
_USUAL_TOKENS = (
    *BERT_TOKENS.items(),
    *((role, f"<{role}>") for role in ("pad", "unk", "mask")),
    ("bos", "<s>"),
    ("eos", "</s>"),
    ("eos", "<|endoftext|>"),
)


@dataclass(frozen=True)
class TokenizerFiles:
    backend: Tokenizer
    """With padding and truncation off."""
    vocab_size: int
    """One more than the highest id, added tokens included."""
    pad_id: int | None
    cls_id: int | None
    sep_id: int | None
    mask_id: int | None
    bos_id: int | None
    eos_id: int | None
    unk_id: int | None
    special_ids: frozenset[int]

    @property
    def end_of_document_id(self) -> int | None:
        return self.eos_id if self.sep_id is None else self.sep_id


def load_tokenizer(folder: Path) -> TokenizerFiles:
    _require_tokenizer_files(folder)
    if plain := load_plain_tokenizer(folder):
        backend, names = plain
    else:
        wrapper = load_hf_tokenizer(folder)
        if not hasattr(wrapper, "backend_tokenizer"):
            raise UserError(
                f"{folder}: {type(wrapper).__name__} doesn't run on the tokenizers library. "
                "Choose a tokenizer that has a tokenizer.json."
            )
        backend = wrapper.backend_tokenizer
        names = {role: getattr(wrapper, f"{role}_token") for role in ROLES}
    backend.no_padding()
    backend.no_truncation()
    ids = {
        f"{role}_id": backend.token_to_id(name) if name else None for role, name in names.items()
    }
    special = {id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special}
    special |= {id_ for id_ in ids.values() if id_ is not None}
    vocab = backend.get_vocab()
    _warn_of_lost_case(folder, backend, vocab)
    return TokenizerFiles(backend, max(vocab.values()) + 1, special_ids=frozenset(special), **ids)


def load_hf_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    """The `transformers` tokenizer of a folder. No code from the folder is run."""
    _require_tokenizer_files(folder)
    import transformers

    loader = transformers.AutoTokenizer
    if not any((folder / f"{name}.json").is_file() for name in ("config", "tokenizer_config")):
        loader = getattr(transformers, _class_for_bare_files(folder))
    try:
        if is_generic(folder):
            # Beside a Qwen model AutoTokenizer would put Qwen's rules in place of the saved ones.
            loader = transformers.PreTrainedTokenizerFast
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The Rust side raises plain Exception.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{folder}: the tokenizer can't be loaded ({reason}). Check that its files are whole."
        ) from error
    # Lacking the files that it looks for, a class silently makes do with its special tokens.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        raise UserError(
            f"{folder}: {type(tokenizer).__name__} finds no vocabulary here. "
            "Add the model's tokenizer.json, or correct tokenizer_class in tokenizer_config.json."
        )
    if not tokenizer.special_tokens_map:
        added = tokenizer.get_added_vocab()
        tokenizer.add_special_tokens(
            {f"{role}_token": name for role, name in _USUAL_TOKENS if name in added}
        )
    return tokenizer


def is_generic(folder: Path) -> bool:
    """Whether the folder says that its tokenizer.json is to be taken as it is."""
    settings = folder / "tokenizer_config.json"
    declared = read_json(settings).get("tokenizer_class") if settings.is_file() else None
    return declared in (GENERIC_CLASS, "TokenizersBackend")


def is_overruled(model: Path) -> bool:
    """Whether AutoTokenizer puts Qwen's rules in place of those saved beside the model's config."""
    config = read_json(model / "config.json") if (model / "config.json").is_file() else {}
    return config.get("model_type") in ("qwen2", "qwen3_5", "qwen3_5_moe") and is_generic(model)


def _warn_of_lost_case(folder: Path, backend: Tokenizer, vocab: dict[str, int]) -> None:
    lowers = backend.normalizer is not None and backend.normalizer.normalize_str("A") == "a"
    if lowers and {"The", "the", "A", "a"} <= vocab.keys():
        log.warning(
            "%s: the vocabulary has capitals, but text is lower-cased. If that is not meant, "
            'put {"do_lower_case": false} into its tokenizer_config.json.',
            folder,
        )


def _class_for_bare_files(folder: Path) -> str:
    for name, class_name in (
        ("tokenizer.json", GENERIC_CLASS),
        ("merges.txt", "GPT2Tokenizer"),
        ("vocab.txt", "BertTokenizer"),
        ("spiece.model", "T5Tokenizer"),
        ("tokenizer.model", "LlamaTokenizer"),
    ):
        if (folder / name).is_file():
            return class_name
    raise UserError(f"{folder}: add the model's config.json, which says what tokenizer this is.")


def _require_tokenizer_files(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(
            f"{folder} is not a folder. Give the folder that holds the tokenizer's files."
        )
    names = {path.name for path in folder.iterdir() if path.is_file()}
    if not (
        names & {"tokenizer.json", "vocab.txt"}
        or names >= {"vocab.json", "merges.txt"}
        or any(name.endswith((".model", ".spm")) for name in names)
    ):
        raise UserError(
            f"{folder} holds no tokenizer. It needs tokenizer.json, or vocab.txt, "
            "or vocab.json with merges.txt, or a SentencePiece model."
        )


def copy_tokenizer(context: StepContext) -> dict[str, Any]:
    """The step that makes a tokenizer folder of GPT-2's two BPE files."""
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
