"""A saved causal LM's tokenizer must leave a prompt open, where BERT's or T5's would close it.

The files are edited as JSON, so that the report can do it too, without `transformers`.
"""

from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from makelm.data.tokenizers.plain import GENERIC_CLASS, TEXT_TEMPLATE
from makelm.files import read_json, write_json, write_text

_WHOLE, _SETTINGS = "tokenizer.json", "tokenizer_config.json"


def closes_prompts(folder: Path) -> bool:
    backend = _backend(folder)
    return backend is not None and _form(backend, "a")[-1] != "$A"


def open_prompts(folder: Path) -> None:
    """Have the tokenizer that `transformers` saved in `folder` add nothing after a single text."""
    if (backend := _backend(folder)) is None or (single := _form(backend, "a"))[-1] == "$A":
        return
    settings = read_json(folder / _SETTINGS)
    # As in makelm's own prompts, a start token stays, and BERT's [CLS] is none.
    _set_single(backend, [single[0], "$A"] if single[0] == settings.get("bos_token") else ["$A"])
    write_text(folder / _WHOLE, backend.to_str())
    # A class of its own would put its rules back, and GPT-2 would add up the token types.
    plain = {"tokenizer_class": GENERIC_CLASS, "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / _SETTINGS, settings | plain | {TEXT_TEMPLATE: single})


def close_texts(tokenizer: Any) -> None:
    """Undo `open_prompts` in a loaded tokenizer: a decoder classifies by the closing token."""
    if single := tokenizer.init_kwargs.pop(TEXT_TEMPLATE, None):
        _set_single(tokenizer.backend_tokenizer, single)


def _backend(folder: Path) -> Tokenizer | None:
    if not ((folder / _WHOLE).is_file() and (folder / _SETTINGS).is_file()):
        return None
    backend = Tokenizer.from_file(str(folder / _WHOLE))
    backend.no_padding()
    return backend if backend.encode("a", add_special_tokens=False).ids else None


def _form(backend: Tokenizer, first: str, second: str | None = None) -> list[str]:
    """What the tokenizer makes of one text or two, as a template such as `<s> $A </s>`."""
    encoded = backend.encode(first, second)
    form: list[str] = []
    pieces = zip(encoded.sequence_ids, encoded.tokens, strict=True)
    for text, run in groupby(pieces, lambda piece: piece[0]):
        form += [token for _, token in run] if text is None else [("$A", "$B")[text]]
    return form


def _set_single(backend: Tokenizer, single: list[str]) -> None:
    pair = _form(backend, "a", "a")
    markers = sorted({*single, *pair} - {"$A", "$B"})
    backend.post_processor = processors.TemplateProcessing(
        single, pair, [(token, backend.token_to_id(token)) for token in markers]
    )
