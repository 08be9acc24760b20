"""`makelm tokenize` against datatrove's `DocumentTokenizer`, on one core and imports aside."""

import hashlib
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from makelm.data.corpus.shards import export_corpus
from makelm.data.download.hub_model import locate_tokenizer
from makelm.data.megatron import MegatronReader
from makelm.data.tokenizers.loading import load_tokenizer
from perf.bench import Bench
from perf.compare import Outcome, compare, note, require_same

TOKENIZERS = {"BERT": "google-bert/bert-base-uncased", "GPT-2": "openai-community/gpt2"}
_MEGABYTES = 50
# Each worker meets each word once, which takes a second that no worker can share.
_REPEATS = 32


def run(bench: Bench) -> None:
    corpus = bench.corpus(_MEGABYTES)
    folders = {name: locate_tokenizer(source) for name, source in TOKENIZERS.items()}
    for name, folder in folders.items():
        # datatrove adds whatever the file's post-processor does, and makelm adds nothing.
        bare, backend = bench.folder / f"{name}.json", load_tokenizer(folder).backend
        backend.post_processor = None
        backend.save(str(bare))
        ours, peer = partial(_time_makelm, corpus, folder), partial(_time_datatrove, corpus, bare)
        outcomes = compare(f"tokenizing, {name}", "MB/s", ours, {"datatrove": peer}, bench.rounds)
        require_same(outcomes, "ids")
    repeated = bench.folder / "repeated.jsonl"
    with repeated.open("wb") as file:
        file.writelines([corpus.read_bytes()] * _REPEATS)
    two, one = (partial(_time_makelm, repeated, folders["GPT-2"], n, wall=True) for n in (2, 1))
    outcomes = compare("tokenizing, GPT-2, 2 workers", "MB/s", two, {"1 worker": one}, bench.rounds)
    require_same(outcomes, "ids")
    note(f"on {corpus.stat().st_size / 1e6:.0f} MB of text; for 2 workers, {_REPEATS} copies of it")


def _time_makelm(corpus: Path, tokenizer: Path, workers: int = 1, *, wall: bool = False) -> Outcome:
    clock = time.monotonic if wall else time.process_time
    with tempfile.TemporaryDirectory(dir=corpus.parent) as output:
        prefix, started = Path(output) / "tokens", clock()
        export_corpus([corpus], tokenizer, prefix, {}, workers=workers, memory_mb=2000)
        return _outcome(corpus, clock() - started, MegatronReader(prefix).tokens)


def _time_datatrove(corpus: Path, tokenizer: Path) -> Outcome:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from loguru import logger

    logger.disable("datatrove")
    with tempfile.TemporaryDirectory(dir=corpus.parent) as output:
        started = time.process_time()
        pipeline = [
            JsonlReader(str(corpus.parent), glob_pattern=corpus.name),
            # Shuffling is off since makelm does that while training.
            DocumentTokenizer(
                f"{output}/tokens", str(tokenizer), eos_token=None, shuffle_documents=False
            ),
        ]
        LocalPipelineExecutor(pipeline, tasks=1, logging_dir=f"{output}/logs").run()
        seconds = time.process_time() - started
        (written,) = Path(output).glob("tokens/*.ds")
        return _outcome(corpus, seconds, np.fromfile(written, np.uint16))


def _outcome(corpus: Path, seconds: float, tokens: np.ndarray) -> Outcome:
    digest = hashlib.sha256(tokens.astype(np.uint16, copy=False)).hexdigest()
    return Outcome(corpus.stat().st_size / 1e6 / seconds, digest)
