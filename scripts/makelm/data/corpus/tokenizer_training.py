"""Trains a WordPiece or byte-level BPE tokenizer on corpora, with the same ids on every run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from makelm.config.datasets import TrainedTokenizer
from makelm.data.corpus.documents import batched, cut_passages
from makelm.data.corpus.reader import Corpus
from makelm.data.tokenizers.plain import (
    BERT_TOKENS,
    GENERIC_CLASS,
    bert_pipeline,
    byte_level_pipeline,
)
from makelm.errors import UserError
from makelm.files import write_json, write_text
from makelm.store.context import StepContext

# As in RoBERTa, one pair of tokens opens and closes a text for every kind of model.
_BPE_TOKENS = {
    "pad": "<pad>",
    **dict.fromkeys(("bos", "cls"), "<s>"),
    **dict.fromkeys(("eos", "sep"), "</s>"),
    "mask": "<mask>",
}
_PASSAGE_CHARACTERS = 2048


def train_tokenizer(context: StepContext) -> dict[str, Any]:
    settings = TrainedTokenizer.model_validate(context.settings["tokenizer"])
    readings = zip(context.roles("corpus"), context.settings["corpora"], strict=True)
    corpora = [Corpus.of_step(context, role, reading) for role, reading in readings]

    def passages() -> Iterator[str]:
        for corpus in corpora:
            for text in corpus.documents():
                for passage in cut_passages(text, _PASSAGE_CHARACTERS):
                    # Text without spaces is cut anyhow: training is quadratic in a word's length.
                    for start in range(0, len(passage), 2 * _PASSAGE_CHARACTERS):
                        yield passage[start : start + 2 * _PASSAGE_CHARACTERS]

    corpus_bytes = sum(len(passage.encode()) for passage in passages())
    if not corpus_bytes:
        raise UserError(
            f"'{context.name}' has no text to train a tokenizer on. "
            "Check the files, and the settings text_column, documents and max_words."
        )
    sample_bytes = min(corpus_bytes, settings.sample_megabytes * 10**6)

    def sample() -> Iterator[str]:
        return _evenly(passages(), sample_bytes, corpus_bytes)

    if settings.train == "wordpiece":
        tokenizer, names = _train_wordpiece(sample, settings), BERT_TOKENS
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        tokenizer, names = _train_bpe(sample(), settings), _BPE_TOKENS
        inputs = ["input_ids", "attention_mask"]
    write_text(context.folder / "tokenizer.json", tokenizer.to_str())
    # The generic class takes tokenizer.json as it is, where a model's own would rebuild it.
    config = {"tokenizer_class": GENERIC_CLASS, "model_input_names": inputs}
    config.update({f"{role}_token": name for role, name in names.items()})
    write_json(context.folder / "tokenizer_config.json", config)
    return {"vocab_size": tokenizer.get_vocab_size(), "corpus_bytes": corpus_bytes}


def _evenly(passages: Iterable[str], sample_bytes: int, corpus_bytes: int) -> Iterator[str]:
    seen = taken = 0
    for passage in passages:
        size = len(passage.encode())
        seen += size
        if taken * corpus_bytes < seen * sample_bytes and taken + size <= sample_bytes:
            taken += size
            yield passage


def _train_wordpiece(sample: Callable[[], Iterator[str]], settings: TrainedTokenizer) -> Tokenizer:
    specials = list(BERT_TOKENS.values())
    rules = {"lowercase": settings.lowercase is not False, "strip_accents": settings.strip_accents}
    learner = bert_pipeline({name: id_ for id_, name in enumerate(specials)}, **rules)
    room = settings.vocab_size - len(specials)
    alphabet, continuations = _choose_alphabet(learner, sample(), max(room // 2, min(room, 256)))
    # The trainer numbers the ## pieces in hash order, and breaks ties by number. Naming them
    # beforehand, which only special tokens allow, makes its result repeatable.
    trainer = trainers.WordPieceTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=specials + continuations,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    learner.train_from_iterator(sample(), trainer)
    tokenizer = bert_pipeline(learner.get_vocab(with_added_tokens=False), **rules)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _choose_alphabet(
    learner: Tokenizer, sample: Iterable[str], room: int
) -> tuple[list[str], list[str]]:
    """The commonest characters that fit into `room` tokens, and the ## pieces that they need."""
    raw_counts = np.zeros(0x110000, np.int64)
    for batch in batched(sample, 1 << 20):
        counts = np.bincount(np.frombuffer("".join(batch).encode("utf-32-le"), "<u4"))
        raw_counts[: len(counts)] += counts
    characters: Counter[str] = Counter()
    for code in np.flatnonzero(raw_counts).tolist():
        for character in "".join(learner.normalizer.normalize_str(chr(code)).split()):
            characters[character] += int(raw_counts[code])
    alphabet: list[str] = []
    continuations: list[str] = []
    for character in sorted(characters, key=lambda character: (-characters[character], character)):
        if len(alphabet) + len(continuations) + 2 > room:
            break
        alphabet.append(character)
        doubled = learner.normalizer.normalize_str(character * 2)
        if len(learner.pre_tokenizer.pre_tokenize_str(doubled)) == 1:
            continuations.append(f"##{character}")
    return sorted(alphabet), sorted(continuations)


def _train_bpe(sample: Iterable[str], settings: TrainedTokenizer) -> Tokenizer:
    specials = list(dict.fromkeys(_BPE_TOKENS.values()))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = byte_level_pipeline(models.BPE())
    if settings.lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=specials,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B </s>",
        special_tokens=[(name, specials.index(name)) for name in ("<s>", "</s>")],
    )
    return tokenizer
