"""Shards that lost their text's vowels or accents before that was counted."""

import unicodedata
from pathlib import Path

from makelm.files import read_json
from makelm.planning.steps import Local, Step
from makelm.store.corrections import Correction
from makelm.store.manifest import Manifest
from makelm.store.store import Store

_HEAD_CHARACTERS = 1 << 16
_NOTABLE_SHARE = 0.01


def _has_many_marks(path: Path, encoding: str | None) -> bool:
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            head = unicodedata.normalize("NFD", file.read(_HEAD_CHARACTERS))
    except (UnicodeError, LookupError):  # Compressed, or Parquet.
        return False
    return sum(unicodedata.category(c) == "Mn" for c in head) > _NOTABLE_SHARE * len(head)


def _strips_marks(folder: Path) -> bool:
    path = folder / "tokenizer.json"
    rules = (read_json(path).get("normalizer") if path.is_file() else None) or {}
    if rules.get("type") != "BertNormalizer":
        return False
    return bool(rules["lowercase"] if rules["strip_accents"] is None else rules["strip_accents"])


def _lost_marks(step: Step, _: Manifest, store: Store) -> bool:
    corpus, encoding = step.inputs["corpus"], step.settings.get("encoding")
    if not isinstance(corpus, Local):
        return False
    tokenizers = (source for role, source in step.inputs.items() if role != "corpus")
    return _has_many_marks(Path(corpus.root, corpus.files[0]), encoding) and any(
        _strips_marks(store.locate(one)) for one in tokenizers
    )


CORRECTIONS = [
    Correction(
        "stripped-marks",
        ("shards", "sentence_shards"),
        "the tokenizer strips this text's accents or vowel marks, and nothing said so",
        _lost_marks,
        certain=False,
    )
]
