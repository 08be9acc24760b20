"""A VAE's two tokenizers, and the markers that each puts around a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from makelm.data.tokenizers.loading import TokenizerFiles, load_tokenizer
from makelm.errors import UserError

# What Optimus adds to GPT-2's vocabulary, in this order.
ADDED_MARKERS = {"pad_token": "<PAD>", "bos_token": "<BOS>", "eos_token": "<EOS>"}


@dataclass(frozen=True)
class SentenceTokenizer:
    files: TokenizerFiles
    first_id: int
    last_id: int
    prefix: str = ""
    """Put before the text."""
    added_ids: tuple[int, ...] = ()
    """The ids of `ADDED_MARKERS`, if the folder's tokenizer lacked markers."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Without markers."""
        prefixed = [self.prefix + text for text in texts]
        encodings = self.files.backend.encode_batch_fast(prefixed, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.files.backend.decode(list(ids))).strip()


@dataclass(frozen=True)
class TokenizerPair:
    encoder: SentenceTokenizer
    decoder: SentenceTokenizer

    @classmethod
    def load(cls, encoder: Path, decoder: Path) -> Self:
        return cls(_for_encoder(encoder), _for_decoder(decoder))


def _for_encoder(folder: Path) -> SentenceTokenizer:
    files = _load(folder)
    if files.cls_id is None or files.sep_id is None:
        raise UserError(
            f"{folder}: the encoder's tokenizer needs markers like BERT's [CLS] and [SEP]. "
            "Give it another 'tokenizer'; the decoder can keep this one as 'decoder_tokenizer'."
        )
    return SentenceTokenizer(files, files.cls_id, files.sep_id)


def _for_decoder(folder: Path) -> SentenceTokenizer:
    files = _load(folder)
    for first, last in ((files.bos_id, files.eos_id), (files.cls_id, files.sep_id)):
        if first is not None and last is not None and first != last:
            return SentenceTokenizer(files, first, last, " ")
    files.backend.add_special_tokens(list(ADDED_MARKERS.values()))
    vocab: dict[str, int] = files.backend.get_vocab()
    pad, first, last = added = tuple(vocab[marker] for marker in ADDED_MARKERS.values())
    files = replace(
        files, vocab_size=max(files.vocab_size, max(added) + 1), pad_id=pad, bos_id=first,
        eos_id=last, special_ids=files.special_ids | set(added),
    )  # fmt: skip
    return SentenceTokenizer(files, first, last, " ", added)


def _load(folder: Path) -> TokenizerFiles:
    files = load_tokenizer(folder)
    # A sentence that spells out a marker doesn't end there.
    files.backend.encode_special_tokens = True
    return files
