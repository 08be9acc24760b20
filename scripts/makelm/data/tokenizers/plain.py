"""Builds the commonest tokenizers as `transformers` would, without the seconds its import takes.

Anything that isn't known to come out the same is left to `transformers`.
"""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from makelm.files import read_json

ROLES = ("pad", "cls", "sep", "mask", "bos", "eos", "unk")
BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_GPT2_TOKENS = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
GENERIC_CLASS = "PreTrainedTokenizerFast"
TEXT_TEMPLATE = "text_template"
"""In a saved causal LM's settings: the markers that its tokenizer had around a single text."""
_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "DistilBertTokenizer": "BertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "TokenizersBackend": "PreTrainedTokenizer",
}
_MODEL_TYPES = (None, "bert", "distilbert", "megatron-bert", "gpt2", "llama")
_UNDERSTOOD_SETTINGS = {
    *(f"{role}_token" for role in ROLES),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
    *("tokenizer_class", "model_max_length", "max_len", "model_input_names", "errors"),
    *("clean_up_tokenization_spaces", "backend", "is_local", "local_files_only", "name_or_path"),
    TEXT_TEMPLATE,
}
Names = dict[str, str | None]


def load_plain_tokenizer(folder: Path) -> tuple[Tokenizer, Names] | None:
    """The tokenizer and its special token for each role, or None if the folder isn't plain."""
    try:
        return _load(folder)
    except Exception:  # Damaged files too are left to transformers, whose error is reported.
        return None


def bert_pipeline(vocab: dict[str, int], **normalization: Any) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=BERT_TOKENS["unk"]))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalization)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(name, vocab[name]) for name in ("[CLS]", "[SEP]")],
    )
    return tokenizer


def byte_level_pipeline(model: models.BPE, add_prefix_space: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _load(folder: Path) -> tuple[Tokenizer, Names] | None:
    settings, config = (
        _optional(folder / f"{name}.json") for name in ("tokenizer_config", "config")
    )
    if (
        settings.keys() - _UNDERSTOOD_SETTINGS
        or config.get("model_type") not in _MODEL_TYPES
        or config.get("tokenizer_class")
        or any(
            _optional(folder / f"{name}.json") for name in ("special_tokens_map", "added_tokens")
        )
    ):
        return None
    whole = folder / "tokenizer.json"
    saved = Tokenizer.from_file(str(whole)) if whole.is_file() else None
    name = settings.get("tokenizer_class", config.get("model_type", "")).removesuffix("Fast")
    if not (settings or config or saved) and (folder / "merges.txt").is_file():
        name = "gpt2"
    name = _CLASSES.get(name, name)
    defaults = {"BertTokenizer": BERT_TOKENS, "GPT2Tokenizer": _GPT2_TOKENS}.get(name, {})
    names = {role: settings.get(f"{role}_token", defaults.get(role)) for role in ROLES}
    specials = [token for token in dict.fromkeys(names.values()) if token is not None]
    added = list(saved.get_added_tokens_decoder().values()) if saved else []
    if name == "PreTrainedTokenizer" and saved and specials and "add_prefix_space" not in settings:
        prefixes_space = getattr(saved.pre_tokenizer, "add_prefix_space", False)
        declared = {token.content for token in added if token.special}
        return (saved, names) if declared >= set(specials) and not prefixes_space else None
    if not defaults or any(names[role] != token for role, token in defaults.items()):
        return None
    if any(t.content not in specials or t.lstrip or t.rstrip or t.single_word for t in added):
        return None
    if name == "BertTokenizer":
        tokenizer = _bert(folder, saved, settings)
    else:
        tokenizer = _gpt2(folder, saved, settings)
    if tokenizer is None or any(tokenizer.token_to_id(token) is None for token in specials):
        return None
    tokenizer.add_special_tokens(specials)
    return tokenizer, names


def _bert(folder: Path, saved: Tokenizer | None, settings: dict[str, Any]) -> Tokenizer | None:
    if saved and not isinstance(saved.model, models.WordPiece):
        return None
    if saved:
        vocab = saved.get_vocab(with_added_tokens=False)
    else:
        vocab = models.WordPiece.read_file(str(folder / "vocab.txt"))
    # transformers takes these from the settings alone, whatever tokenizer.json says.
    return bert_pipeline(
        vocab,
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )


def _gpt2(folder: Path, saved: Tokenizer | None, settings: dict[str, Any]) -> Tokenizer | None:
    if saved is None:
        model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    elif isinstance(saved.post_processor, processors.ByteLevel | None) and not (
        saved.model.dropout or saved.model.ignore_merges or saved.model.end_of_word_suffix
    ):
        model = saved.model
    else:
        return None
    return byte_level_pipeline(model, settings.get("add_prefix_space", False))


def _optional(path: Path) -> Any:
    return read_json(path) if path.is_file() else {}
