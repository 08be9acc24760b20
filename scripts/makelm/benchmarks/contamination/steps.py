"""Searches a corpus for runs of words that examples share with it, then scores each task."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from makelm.data.corpus.overlap import NgramIndex, read_example_set
from makelm.data.corpus.reader import Corpus
from makelm.errors import UserError
from makelm.files import read_json, write_json
from makelm.metrics.scores import make_scores, write_examples
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext

_MATCHES = "matches.json"


class _Search:
    """One corpus, piece by piece. Finished pieces are kept in the scratch folder."""

    def __init__(self, context: StepContext) -> None:
        self._settings = context.settings
        self._corpus = Corpus.of_step(context)
        self.paths = self._corpus.piece_paths(context.scratch, ".json")
        self.sets = {
            name: read_example_set(context, name, where)
            for name, where in context.settings["sets"].items()
        }

    @cached_property
    def index(self) -> NgramIndex:
        examples = [example for examples in self.sets.values() for example in examples]
        return NgramIndex(examples, self._settings["n"], self._settings["min_words"])

    def search(self, pieces: Iterable[int]) -> None:
        """In rising order, so that the first piece to hold an n-gram is one that reports it."""
        for piece in pieces:
            if self.paths[piece].exists():
                continue
            found: dict[int, str] = {}
            documents = 0
            for document in self._corpus.pieces[piece].documents():
                documents += 1
                for example, words in self.index.matches(document):
                    found.setdefault(example, words)
            write_json(self.paths[piece], {"documents": documents, "found": found})


def search_pieces(context: StepContext) -> dict[str, Any]:
    work = _Search(context)
    work.search(range(context.part, len(work.paths), context.num_parts))
    return {}


def search_corpus(context: StepContext) -> dict[str, Any]:
    work = _Search(context)
    work.search(range(len(work.paths)))
    found: dict[str, str] = {}
    documents = 0
    for piece in map(read_json, work.paths):
        found = piece["found"] | found
        documents += piece["documents"]
    if not documents:
        hint = "Check its files, and the settings text_column, documents and max_words."
        raise UserError(f"{context.name}: the corpus yields no document. {hint}")
    too_short, first, matches = set(work.index.too_short), 0, {}
    for name, examples in work.sets.items():
        numbers = range(first, first + len(examples))
        matches[name] = {
            "match": [found.get(str(number)) for number in numbers],
            "too_short": [int(number in too_short) for number in numbers],
            "fingerprint": digest_of(examples),
        }
        first += len(examples)
    write_json(context.folder / _MATCHES, matches)
    return {"documents": documents}


def score_task(context: StepContext) -> dict[str, Any]:
    matches, scores = read_json(context.paths["search"] / _MATCHES), []
    for split, name in context.settings["splits"].items():
        found, count = matches[name], len(matches[name]["match"])
        flags = {
            "contaminated": [int(match is not None) for match in found["match"]],
            "too_short": found["too_short"],
        }
        columns = {"index": range(count), **flags, "match": found["match"]}
        write_examples(context.folder, split, columns)
        shares = {metric: 100 * sum(values) / count for metric, values in flags.items()}
        scores += make_scores(split, shares, count, found["fingerprint"])
    return {"status": "ok", "scores": scores}
