"""The preprocessing stage: parallel jobs tokenize a corpus's pieces, and one joins them."""

import logging
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from makelm.data.corpus.documents import Reading
from makelm.data.corpus.encoder import Encoder
from makelm.data.corpus.merging import Merge, ShardWriter
from makelm.data.corpus.piece_files import write_piece
from makelm.data.corpus.pieces import corpus_files, plan_pieces
from makelm.data.megatron import token_dtype
from makelm.data.tokenizer_files import load_tokenizer
from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.study.steps import digest_of

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30


class Tokenization:
    """One corpus on its way through one tokenizer. Finished pieces are kept in `scratch`."""

    def __init__(
        self,
        files: Sequence[Path],
        tokenizer_folder: Path,
        settings: dict[str, Any],
        scratch: Path,
        memory_mb: int,
    ) -> None:
        self._settings, self._memory_mb = settings, memory_mb
        self._reading = Reading.from_settings(settings)
        self._tokenizer = load_tokenizer(tokenizer_folder)
        if settings.get("append_eod") and self._tokenizer.end_of_document_id is None:
            raise UserError(
                f"{tokenizer_folder} has no token to end a document with. "
                "Name an eos_token in its tokenizer_config.json."
            )
        self._pieces = plan_pieces(files, self._reading)
        # Named by the cuts, so that pieces left by a release that cut elsewhere are never used.
        cuts = digest_of([[(s.start, s.end) for s in piece.segments] for piece in self._pieces])
        self.paths = [scratch / f"piece-{cuts}-{index}" for index in range(len(self._pieces))]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, self._memory_mb)

    def tokenize(self, indices: Iterable[int]) -> int:
        """Tokenize those of the pieces that are missing, and say how many that were."""
        missing = [index for index in indices if not self.paths[index].exists()]
        reported = time.monotonic()
        for done, index in enumerate(missing, 1):
            write_piece(self.paths[index], self._pieces[index], self._reading, self._encoder)
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                log.info("Tokenized %d of this job's %d pieces", done, len(missing))
                reported = time.monotonic()
        return len(missing)

    def merge(self, name: str) -> Merge:
        self.tokenize(range(len(self.paths)))
        return Merge(
            name,
            self.paths,
            token_dtype(self._tokenizer.vocab_size),
            self._tokenizer.end_of_document_id if self._settings.get("append_eod") else None,
            self._settings.get("deduplicate", False),
            self._settings.get("holdout_fraction", 0.0),
        )


def tokenize_pieces(context: StepContext) -> dict[str, Any]:
    work = _tokenization(context)
    return {"pieces": work.tokenize(range(context.part, len(work.paths), context.num_parts))}


def merge_shards(context: StepContext) -> dict[str, Any]:
    merge = _tokenization(context).merge(f"The corpus of '{context.name}'")
    with (
        ShardWriter(context.folder, "train", merge.dtype) as train,
        ShardWriter(context.folder, "validation", merge.dtype) as validation,
    ):
        sinks = {"train": train.add, "validation": validation.add}
        return merge.write(sinks, context.scratch, context.resources.memory_mb)


def _tokenization(context: StepContext) -> Tokenization:
    return Tokenization(
        corpus_files(context, "corpus"),
        context.paths["tokenizer"],
        context.settings,
        context.scratch,
        context.resources.memory_mb,
    )
