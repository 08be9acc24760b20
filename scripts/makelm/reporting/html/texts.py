"""Texts that runs leave beside their scores: a VAE's interpolations, and contaminated examples."""

from collections.abc import Iterator
from dataclasses import dataclass

from makelm.files import read_json
from makelm.reporting.resampling import read_examples
from makelm.reporting.tables import EntryTable
from makelm.reporting.wording import counted, task_title
from makelm.store.store import Store

_MAX_MATCHES = 5


@dataclass(frozen=True)
class Excerpt:
    title: str
    key: str
    """Of the run."""
    passages: list[list[str]]


def interpolations(built: EntryTable, store: Store) -> Iterator[Excerpt]:
    """Of each row's first run."""
    for row in built.rows if built.table.family == "vae" else ():
        for outcome in [one for one in row.outcomes if one.status == "ok"][:1]:
            path = store.path(outcome.run.step) / "interpolations.json"
            if path.exists():
                yield Excerpt(built.short_name(row), outcome.run.step.key, read_json(path))


def matches(built: EntryTable, store: Store) -> Iterator[Excerpt]:
    """The first few n-grams that evaluation examples share with a corpus."""
    for row in built.rows if built.table.family == "contamination" else ():
        for outcome in (one for one in row.outcomes if one.status == "ok"):
            for split in dict.fromkeys(split for split, _ in outcome.run.columns):
                examples = read_examples(store.path(outcome.run.step), split)
                found = [text for text in examples.get("match", ()) if text]
                if found:
                    place = f"{task_title(outcome.run.task)} {split} in {built.short_name(row)}"
                    title = f"{place}: {counted(len(found), 'example')}"
                    yield Excerpt(title, outcome.run.step.key, [found[:_MAX_MATCHES]])
