"""Tokenizes files into one Megatron pair, outside any study."""

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from makelm.data.corpus.shards import Tokenization
from makelm.data.megatron import write_megatron
from makelm.errors import UserError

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
        work = Tokenization(files, tokenizer_folder, settings, scratch, memory_mb)
        if (workers := min(workers, len(work.paths))) > 1:
            _tokenize_in_parallel(work, workers)
        merge = work.merge(str(files[0]) + (" (with the other files)" if files[1:] else ""))
        with write_megatron(prefix, merge.dtype) as writer:
            counts = merge.write({"train": writer.add}, scratch, memory_mb)
    return {**counts["train"], "dropped": counts["dropped"]}


def _tokenize_in_parallel(work: Tokenization, workers: int) -> None:
    # Forked workers inherit the loaded tokenizer and the plan.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _inherit, (work,)) as pool:
        try:
            list(pool.map(_tokenize_piece, range(len(work.paths))))
        except BrokenProcessPool:
            raise UserError("A worker was killed, perhaps for memory. Lower --workers.") from None


def _inherit(work: Tokenization) -> None:
    _inherited.append(work)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """The workers of a pool whose parent was killed would otherwise wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tokenize_piece(index: int) -> None:
    _inherited[0].tokenize([index])
