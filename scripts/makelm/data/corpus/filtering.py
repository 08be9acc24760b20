"""Runs one of a dataset's filters: datatrove's, length, overlap, or a user's function."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from makelm.config.datasets import PUBLISHED_FILTERS
from makelm.data.corpus.cleaning import Cleaning, Placed, Tally, place_of, require_versions
from makelm.data.corpus.overlap import NgramIndex, read_example_set
from makelm.errors import UserError, suggest
from makelm.plugins import PluginError, blaming, load_plugin, modules_beside
from makelm.spelling import excerpt, quoted, spelled
from makelm.store.context import StepContext


@dataclass(frozen=True)
class Dropped:
    reason: str


Judge = Callable[[str], str | Dropped]
"""Gives the text to go on with."""


def published_filter(name: str, options: dict[str, Any]) -> Judge:
    from datatrove.data import Document
    from datatrove.pipeline import filters

    from makelm.data.corpus.english import CachingEnglish

    filter_class = getattr(filters, PUBLISHED_FILTERS[name])
    known = inspect.signature(filter_class).parameters.keys() - {"exclusion_writer"}
    for option in sorted(options.keys() - known):
        raise UserError(f"The filter '{name}' has no option '{option}'. {suggest(option, known)}")
    # YAML has no tuples, and `str.endswith` takes no list.
    given = {key: tuple(one) if isinstance(one, list) else one for key, one in options.items()}
    published = filter_class(**{"language": CachingEnglish(), **given})

    def judge(text: str) -> str | Dropped:
        document = Document(text, id="")
        verdict = published.filter(document)
        keeps, reason = verdict if isinstance(verdict, tuple) else (verdict, "dropped")
        return document.text if keeps else Dropped(reason)

    return judge


def within_limits(limits: dict[str, int], text: str) -> str | Dropped:
    for unit, count in (("characters", len(text)), ("words", len(text.split()))):
        if count < limits.get(f"min_{unit}", 0):
            return Dropped(f"too_few_{unit}")
        if count > limits.get(f"max_{unit}", math.inf):
            return Dropped(f"too_many_{unit}")
    return text


def decontamination(context: StepContext, options: dict[str, Any]) -> Judge:
    sets = (read_example_set(context, label, where) for label, where in options["sets"].items())
    examples = [example for examples in sets for example in examples]
    index = NgramIndex(examples, options["n"], options["min_words"])
    return lambda text: Dropped("overlap") if index.overlaps(text) else text


def own_filter(path: Path, name: str, options: dict[str, Any]) -> Judge:
    function, files = load_plugin(path, name), [path, *modules_beside(path)]
    try:
        inspect.signature(function).bind("", **options)
    except TypeError as error:
        raise UserError(
            f"{path}: '{name}' can't be called with a text and the options {spelled(options)}: "
            f"{error}."
        ) from None

    def judge(text: str) -> str | Dropped:
        with blaming(files):
            verdict = function(text, **options)
        if isinstance(verdict, str):
            verdict.encode()  # Half of a surrogate pair fails here, where the place is known.
            return verdict
        if not isinstance(verdict, bool | np.bool_):
            raise UserError(
                f"it returned {excerpt(repr(verdict), 40)}. Return True to keep a document, False "
                "to drop it, or the text to put in its place."
            )
        return text if verdict else Dropped("dropped")

    return judge


class Filtering:
    def __init__(self, context: StepContext) -> None:
        self._context = context
        self.cleaning = Cleaning(context, context.settings["filter"])

    @cached_property
    def _judge(self) -> Judge:
        """Loaded only by a job that has a piece to do."""
        require_versions(self._context)
        name, options = self._context.settings["filter"], self._context.settings["options"]
        if path := self._context.paths.get("code"):
            return own_filter(path, name, options)
        if name == "decontaminate":
            return decontamination(self._context, options)
        if name == "length":
            return partial(within_limits, options)
        return published_filter(name, options)

    def keep(self, piece: int, documents: Iterable[Placed], tally: Tally) -> Iterator[Placed]:
        judge = self._judge
        for position, text in documents:
            try:
                verdict = judge(text)
            except MemoryError:
                raise
            except Exception as error:
                place = place_of(self.cleaning.corpus.pieces[piece], position)
                raise _failure(tally.name, place, text, error) from error
            if isinstance(verdict, Dropped) or not verdict or verdict.isspace():
                tally.drop(text, verdict.reason if isinstance(verdict, Dropped) else "empty")
            else:
                tally.rewritten += verdict != text
                tally.keep(verdict)
                yield position, verdict


def _failure(name: str, place: str, text: str, error: Exception) -> UserError:
    cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    kind = PluginError if isinstance(error, PluginError) else UserError
    return kind(f"{place}, which starts {quoted(text, 40)}: the filter '{name}' failed: {cause}")


def filter_pieces(context: StepContext) -> dict[str, Any]:
    work = Filtering(context)
    return work.cleaning.clean(work.keep)


def merge_filtered(context: StepContext) -> dict[str, Any]:
    work = Filtering(context)
    work.cleaning.clean(work.keep)
    return work.cleaning.merge()
