"""Tokenizes a corpus in pieces, and joins them into shards or into one Megatron pair."""

import logging
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from makelm.data.corpus.encoding import Encoder
from makelm.data.corpus.merging import Merge, ShardWriter, write_piece
from makelm.data.corpus.reader import Corpus
from makelm.data.megatron import token_dtype, write_megatron
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.data.tokenizers.lost_text import count_lost_text, report_lost_text
from makelm.errors import UserError
from makelm.store.context import StepContext

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30


class Tokenization:
    """One corpus on its way through one tokenizer. Finished pieces are kept in `scratch`."""

    def __init__(
        self,
        corpus: Corpus,
        tokenizer_folder: Path,
        settings: dict[str, Any],
        scratch: Path,
        memory_mb: int,
    ) -> None:
        self._settings, self._memory_mb = settings, memory_mb
        self.tokenizer = load_tokenizer(tokenizer_folder)
        if settings.get("append_eod") and self.tokenizer.end_of_document_id is None:
            raise UserError(
                f"{tokenizer_folder} has no token to end a document with. "
                "Name an eos_token in its tokenizer_config.json."
            )
        self.corpus, self.paths = corpus, corpus.piece_paths(scratch)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self._memory_mb)

    def tokenize(self, indices: Iterable[int]) -> int:
        """Tokenize those of the pieces that are missing, and say how many that were."""
        missing = [index for index in indices if not self.paths[index].exists()]
        reported = time.monotonic()
        for done, index in enumerate(missing, 1):
            write_piece(self.paths[index], self.corpus.pieces[index], self._encoder)
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                log.info("Tokenized %d of this job's %d pieces", done, len(missing))
                reported = time.monotonic()
        return len(missing)

    def merge(self, name: str) -> Merge:
        self.tokenize(range(len(self.paths)))
        return Merge(
            name,
            self.paths,
            token_dtype(self.tokenizer.vocab_size),
            self.tokenizer.end_of_document_id if self._settings.get("append_eod") else None,
            self._settings.get("deduplicate", False),
            self._settings.get("holdout_fraction", 0.0),
        )


def tokenize_pieces(context: StepContext) -> dict[str, Any]:
    work = _tokenization(context)
    return {"pieces": work.tokenize(range(context.part, len(work.paths), context.num_parts))}


def merge_shards(context: StepContext) -> dict[str, Any]:
    work = _tokenization(context)
    merge = work.merge(f"The corpus of '{context.name}'")
    lost = count_lost_text(work.tokenizer.backend, work.corpus.sample())
    report_lost_text(context, lost, f"the corpus '{context.name}'")
    with (
        ShardWriter(context.folder, "train", merge.dtype) as train,
        ShardWriter(context.folder, "validation", merge.dtype) as validation,
    ):
        sinks = {"train": train.add, "validation": validation.add}
        return merge.write(sinks, context.scratch, context.resources.memory_mb)


def _tokenization(context: StepContext) -> Tokenization:
    return Tokenization(
        Corpus.of_step(context),
        context.paths["tokenizer"],
        context.settings,
        context.scratch,
        context.resources.memory_mb,
    )


_inherited: list[Tokenization] = []


def export_corpus(
    files: Sequence[Path],
    tokenizer_folder: Path,
    prefix: Path,
    settings: dict[str, Any],
    *,
    workers: int,
    memory_mb: int,
) -> dict[str, Any]:
    """Write `PREFIX.bin` and `PREFIX.idx`, or nothing, and return the counts."""
    # Each worker is one core, and no thread pool may be running when they are forked.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{prefix.name}.", dir=prefix.parent) as name:
        scratch = Path(name)
        work = Tokenization(Corpus(files, settings), tokenizer_folder, settings, scratch, memory_mb)
        if (workers := min(workers, len(work.paths))) > 1:
            _tokenize_in_parallel(work, workers)
        merge = work.merge(str(files[0]) + (" (with the other files)" if files[1:] else ""))
        lost = count_lost_text(work.tokenizer.backend, work.corpus.sample())
        if warning := lost.warning("the corpus"):
            log.warning("Warning: %s", warning)
        with write_megatron(prefix, merge.dtype) as writer:
            counts = merge.write({"train": writer.add}, scratch, memory_mb)
    return {**counts["train"], "dropped": counts["dropped"]}


def _tokenize_in_parallel(work: Tokenization, workers: int) -> None:
    # Forked workers inherit the loaded tokenizer and the plan.
    with worker_pool(workers, work) as pool:
        list(pool.map(_tokenize_piece, range(len(work.paths))))


@contextmanager
def worker_pool(workers: int, *inherited: Tokenization) -> Iterator[ProcessPoolExecutor]:
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _inherit, (inherited,)) as pool:
        try:
            yield pool
        except BrokenProcessPool:
            raise UserError("A worker was killed, perhaps for memory. Lower --workers.") from None


def _inherit(inherited: Sequence[Tokenization]) -> None:
    _inherited.extend(inherited)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """The workers of a pool whose parent was killed would otherwise wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tokenize_piece(index: int) -> None:
    _inherited[0].tokenize([index])
