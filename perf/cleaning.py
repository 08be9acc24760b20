"""MinHash and the published filters against datatrove's pipelines, and how their costs grow.

All by processor time on one core, from JSONL to JSONL, and imports aside.
"""

import json
import string
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

from makelm.config.datasets import PUBLISHED_FILTERS, Filter
from makelm.config.resources import Resources
from makelm.data.corpus.export import clean_files
from makelm.data.corpus.reader import Corpus
from makelm.errors import UserError
from makelm.planning import cleaning
from makelm.planning.graph import build_graph
from makelm.planning.steps import Step, digest_of
from makelm.store.store import Store
from perf.bench import Bench, Missing
from perf.compare import OURS, Outcome, compare, in_fresh_process, note, require_same
from perf.growth import cost_of, enlarge

_PAGE_CHARACTERS = range(1000, 20_000)
_MINHASH_MEGABYTES, _FILTER_MEGABYTES = 4, 0.7
_COPY_EVERY, _COPY_MARK = 10, " (A planted copy.)"
# In FineWeb's order.
_FILTERS = ("gopher_repetition", "gopher_quality", "c4", "fineweb")
_TIMES = 10


def run(bench: Bench) -> None:
    try:
        cleaning.installed_versions([*cleaning.MINHASH_PACKAGES, "spacy"])
    except UserError:
        raise Missing("the extra 'cleaning'") from None
    texts = Corpus([bench.corpus(50)], {}).documents()
    pages = [text for text in texts if len(text) in _PAGE_CHARACTERS]
    if len(pages) < _COPY_EVERY * _TIMES:
        raise Missing("100 documents of 1,000 to 20,000 characters")
    few = _sample(pages, _MINHASH_MEGABYTES)
    copies = [text + _COPY_MARK for text in few[::_COPY_EVERY]]
    with_copies = _write(bench.folder / "copies.jsonl", few + copies)
    _compare_minhash(bench, with_copies)
    many = _sample(pages, _TIMES * _FILTER_MEGABYTES)
    small = _write(bench.folder / "small.jsonl", many[::_TIMES])
    _compare_filters(bench, small)
    large = _write(bench.folder / "large.jsonl", many)
    _show_growth(bench, "filters", {"filters": list(_FILTERS)}, small, large)
    sizes = (enlarge(with_copies, times, string.ascii_lowercase) for times in (2, 2 * _TIMES))
    _show_growth(bench, "MinHash", {"deduplicate": "minhash"}, *sizes)


def _sample(pages: list[str], megabytes: float) -> list[str]:
    """From all over, since a corpus's parts differ."""
    mixed = sorted(pages, key=digest_of)
    ends = takewhile(lambda end: end <= megabytes * 1e6, accumulate(map(len, mixed)))
    return mixed[: len(list(ends))]


def _write(path: Path, texts: Iterable[str]) -> Path:
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def _megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


def _compare_minhash(bench: Bench, corpus: Path) -> None:
    peers = {
        "datatrove, splitting at white space": partial(_time, _their_minhash, corpus, tuned=True),
        "datatrove": partial(_time, _their_minhash, corpus, tuned=False),
    }
    outcomes = compare("MinHash", "MB/s", partial(_time, _ours, corpus), peers, bench.rounds)
    for name, (first, *_) in outcomes.items():
        copies = sum(text.endswith(_COPY_MARK) for text in first.evidence)
        note(f"{name} keeps {len(first.evidence):,} documents, {copies} of them planted copies")
        if copies and name == OURS:
            raise SystemExit("MinHash has missed copies that it is all but sure to find.")


def _compare_filters(bench: Bench, corpus: Path) -> None:
    for names in (_FILTERS, *([name] for name in _FILTERS)):
        ours, peer = (partial(_time, one, corpus, names=names) for one in (_ours, _their_filters))
        title, rounds = ("all four filters", bench.rounds) if names[1:] else (names[0], 1)
        require_same(compare(title, "MB/s", ours, {"datatrove": peer}, rounds), "documents")


def _import_first(*, spacy: bool) -> None:
    """Imports take seconds, which would hide the work."""
    import datatrove.executor
    import datatrove.pipeline.dedup.minhash
    import datatrove.pipeline.filters
    import datatrove.pipeline.readers
    import datatrove.pipeline.writers  # noqa: F401
    from loguru import logger

    logger.disable("datatrove")
    for name in ("makelm.data.corpus.minhash", *(["spacy.lang.en"] if spacy else [])):
        import_module(name)


def _time(clean: Any, corpus: Path, **options: Any) -> Outcome:
    """`clean` returns the files that it wrote."""
    _import_first(spacy="names" in options or not options.get("tuned", True))
    with tempfile.TemporaryDirectory(dir=corpus.parent) as folder:
        started = time.process_time()
        files = clean(corpus, Path(folder), **options)
        rate = _megabytes(corpus) / (time.process_time() - started)
        return Outcome(rate, list(Corpus(files, {}).documents()))


def _ours(corpus: Path, folder: Path, names: Sequence[str] = ()) -> list[Path]:
    filters = [Filter(kind=name) for name in names]
    return clean_files([corpus], {}, filters, minhash=not names, folder=folder, workers=1)[0]


def _run_pipeline(folder: Path, *steps: Any, tasks: int = 1) -> None:
    from datatrove.executor import LocalPipelineExecutor

    logs = tempfile.mkdtemp(dir=folder)
    LocalPipelineExecutor(list(steps), tasks=tasks, workers=1, logging_dir=logs).run()


def _reader(corpus: Path) -> Any:
    from datatrove.pipeline.readers import JsonlReader

    return JsonlReader(str(corpus.parent), glob_pattern=corpus.name, add_file_path=False)


def _keep_through(corpus: Path, folder: Path, *steps: Any) -> list[Path]:
    from datatrove.pipeline.writers import JsonlWriter

    # By default it would compress, which makelm doesn't.
    writer = JsonlWriter(str(folder / "kept"), compression=None)
    _run_pipeline(folder, _reader(corpus), *steps, writer)
    return sorted(folder.glob("kept/*"))


def _their_filters(corpus: Path, folder: Path, names: Sequence[str]) -> list[Path]:
    from datatrove.pipeline import filters

    return _keep_through(corpus, folder, *(getattr(filters, PUBLISHED_FILTERS[n])() for n in names))


def _their_minhash(corpus: Path, folder: Path, *, tuned: bool) -> list[Path]:
    import xxhash
    from datatrove.pipeline.dedup import minhash
    from datatrove.utils.word_tokenizers import WhitespaceTokenizer

    class AsMakelm(WhitespaceTokenizer):  # type: ignore[misc]
        """datatrove's own class of that name still goes through spaCy."""

        word_tokenize = staticmethod(str.split)

    signatures, pairs, dropped = (str(folder / name) for name in ("signatures", "pairs", "dropped"))
    sign = minhash.MinhashDedupSignature(signatures, language=AsMakelm() if tuned else "en")
    # Its own function, but for the encoding: xxhash 4 takes no strings.
    sign._hash_func = lambda text: xxhash.xxh64_intdigest(text.encode())
    minhash.tqdm = lambda files, **_: files
    buffer = {"lines_to_buffer": 1000} if tuned else {}
    _run_pipeline(folder, _reader(corpus), sign)
    match = minhash.MinhashDedupBuckets(signatures, pairs, **buffer)
    _run_pipeline(folder, match, tasks=sign.config.num_buckets)
    _run_pipeline(folder, minhash.MinhashDedupCluster(pairs, dropped, **buffer))
    return _keep_through(corpus, folder, minhash.MinhashDedupFilter(dropped, **buffer))


def _show_growth(bench: Bench, title: str, asked: dict[str, Any], small: Path, large: Path) -> None:
    few, many = (_costs(bench, {"path": str(corpus), **asked}) for corpus in (small, large))
    short, long = (sum(seconds for seconds, _ in costs.values()) for costs in (few, many))
    print(
        f"growth of {title}, from {_megabytes(small):.1f} MB to {_megabytes(large):.1f} MB: "
        f"{long / short:.1f}x the time; {_megabytes(large) / long:.2f} MB/s at the larger",
        flush=True,
    )
    for kind in few:
        note(
            f"{kind}: {few[kind][0]:.2f} s to {many[kind][0]:.2f} s; peak memory by then "
            f"{few[kind][1]:.0f} MB to {many[kind][1]:.0f} MB, of {Resources().memory}"
        )


def _costs(bench: Bench, dataset: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """Of each step that cleans it, run through the store."""
    entry = {"objective": "clm", "corpus": "text", "tokenizer": {"train": "bpe"}, "model": "tiny"}
    study = {"datasets": {"text": dataset}, "pretrain": {"gpt": entry | {"steps": 1}}}
    steps = build_graph(bench.write_study("study", study), bench.folder).steps.values()
    own = [step for step in steps if step.kind in cleaning.STEP_TYPES]
    return in_fresh_process(partial(_run_steps, Store(bench.folder), own))


def _run_steps(store: Store, steps: list[Step]) -> dict[str, tuple[float, float]]:
    _import_first(spacy=steps[0].kind == cleaning.FILTER)
    return {step.settings.get("filter", step.kind.name): cost_of(store, step) for step in steps}
