"""What all steps that clean a corpus share: a JSONL file for each piece, and a tally of the rest.

Pieces are the same for any number of jobs, and their tallies are added up in corpus order, so the
files, the counts and the examples are too.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from makelm.data.corpus.documents import read_documents
from makelm.data.corpus.reader import Corpus, Piece
from makelm.errors import UserError
from makelm.files import atomic, link_or_copy, read_json, write_json
from makelm.planning.cleaning import installed_versions
from makelm.store.context import StepContext

_EXAMPLES_PER_REASON = 3
_EXAMPLE_CHARACTERS = 300


@dataclass
class Tally:
    """What one stage kept and dropped."""

    name: str
    documents: int = 0
    bytes: int = 0
    rewritten: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)
    """By reason, the starts of the first documents that were dropped."""

    def keep(self, text: str) -> None:
        self.documents += 1
        self.bytes += len(text) if text.isascii() else len(text.encode())

    def drop(self, text: str, reason: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        if len(examples := self.examples.setdefault(reason, [])) < _EXAMPLES_PER_REASON:
            examples.append(text[:_EXAMPLE_CHARACTERS])

    def add(self, later: "Tally") -> None:
        self.documents += later.documents
        self.bytes += later.bytes
        self.rewritten += later.rewritten
        self.dropped = dict(Counter(self.dropped) + Counter(later.dropped))
        for reason, texts in later.examples.items():
            self.examples[reason] = [*self.examples.get(reason, ()), *texts][:_EXAMPLES_PER_REASON]


Placed = tuple[int, str]
"""A document's position in its piece, and its text."""
Clean = Callable[[int, Iterable[Placed], Tally], Iterator[Placed]]
"""Takes a piece's number, its documents and a tally to fill, and yields those to keep."""


class Cleaning:
    """One corpus on its way through a step. Finished pieces are kept in scratch.

    With the input `earlier`, the documents are those that this step left of the same pieces. They
    keep their positions, so that a message can name a document's place in the user's own files.
    """

    def __init__(self, context: StepContext, stage: str) -> None:
        self._context, self._stage = context, stage
        self.corpus = Corpus.of_step(context)
        self._texts = self.corpus.piece_paths(context.scratch, ".jsonl")
        self._tallies = self.corpus.piece_paths(context.scratch, ".json")
        self._earlier = context.input_results.get("earlier")
        if self._earlier and self._earlier["cuts"] != self.corpus.cuts:
            raise RuntimeError("the corpus is not cut into the pieces that were filtered")

    def clean(self, clean: Clean) -> dict[str, Any]:
        """Clean those of this job's pieces that are missing, and say how many that were."""
        missing = missing_of_job(self._context, self._tallies)
        for index in missing:
            read, tally = Tally("read"), Tally(self._stage)
            with atomic(self._texts[index]) as temporary, temporary.open("wb") as file:
                for position, text in clean(index, self._documents(index, read), tally):
                    row = {"text": text, "position": position}
                    file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            # Last, since it says that the piece is done.
            write_json(self._tallies[index], [asdict(read), asdict(tally)])
        return {"pieces": len(missing)}

    def merge(self) -> dict[str, Any]:
        """Put the pieces into the step's folder, and return the tallies of all stages so far."""
        totals, emptied = [Tally("read"), Tally(self._stage)], []
        for index, path in enumerate(self._tallies):
            for total, tally in zip(totals, read_json(path), strict=True):
                total.add(Tally(**tally))
            if self._texts[index].stat().st_size:
                link_or_copy(self._texts[index], _part_file(self._context.folder, index))
            else:
                emptied.append(index)
        _refuse_if_empty(self._context.name, totals)
        read, own = map(asdict, totals)
        stages = [*(self._earlier["stages"] if self._earlier else [read]), own]
        return {"stages": stages, "cuts": self.corpus.cuts, "empty_pieces": emptied}

    def _documents(self, index: int, read: Tally) -> Iterator[Placed]:
        if not self._earlier:
            dropped: Counter[str] = Counter()
            for position, text in enumerate(self.corpus.pieces[index].documents(dropped)):
                read.keep(text)
                yield position, text
            read.dropped = dict(dropped)
        elif index not in self._earlier["empty_pieces"]:
            with _part_file(self._context.paths["earlier"], index).open("rb") as file:
                for row in map(json.loads, file):
                    read.keep(row["text"])
                    yield row["position"], row["text"]


def _part_file(folder: Path, piece: int) -> Path:
    return folder / f"part-{piece:07d}.jsonl"


def missing_of_job(context: StepContext, paths: Sequence[Path]) -> list[int]:
    """Job i of N makes every Nth file. A step's own job makes all that are still missing."""
    own = range(context.part, len(paths), context.num_parts)
    return [index for index in own if not paths[index].exists()]


def require_versions(context: StepContext) -> None:
    """A job may run in another environment than the one that made the key."""
    planned = context.settings["packages"]
    try:
        found = installed_versions(list(planned))
    except UserError as error:
        raise UserError(f"Cleaning '{context.name}': {error}") from None
    for name in (name for name in planned if found[name] != planned[name]):
        raise UserError(
            f"Cleaning '{context.name}' was planned with {name} {planned[name]}, and this job has "
            f"{found[name]}. Install the same version in both places."
        )


def place_of(piece: Piece, position: int) -> str:
    """The file of the piece's usable document at `position`, and its number among all of that
    file's documents. Slow, and so only for messages."""
    for segment in piece.segments:
        dropped: Counter[str] = Counter()
        for kept, _ in enumerate(Piece((segment,), piece.reading).documents(dropped), 1):
            if (position := position - 1) < 0:
                number = kept + dropped.total()
                if segment.start:
                    before = replace(segment, start=0, end=segment.start)
                    number += sum(1 for _ in read_documents(before, piece.reading))
                return f"{segment.source.path}, document {number}"
    raise IndexError("the piece has fewer documents")


def _refuse_if_empty(name: str, totals: Sequence[Tally]) -> None:
    for total in (total for total in totals if not total.documents):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in total.dropped.items())
        if total is totals[0]:
            raise UserError(
                f"'{name}' yields no document{f' (dropped: {reasons})' if reasons else ''}. "
                "Check the files, and the settings text_column, documents and max_words."
            )
        raise UserError(
            f"The filter '{total.name}' drops every document of '{name}' that reaches it "
            f"({reasons}). Loosen its 'options', or remove it."
        )
