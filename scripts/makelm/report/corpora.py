"""What happened to the data: each corpus's way through its filters, and the passes over it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from makelm.planning.cleaning import CLEANING_KINDS, DEDUPLICATE, FILTER, STEP_TYPES
from makelm.planning.steps import Stored
from makelm.report.tables import TextTable
from makelm.results.api import Results
from makelm.results.conditions import Note
from makelm.store.manifest import Manifest
from makelm.units import format_bytes

_SPLITS = ("train", "validation")
_CLEANERS = {kind.name for kind in STEP_TYPES}


@dataclass(frozen=True)
class CleanedCorpus:
    table: TextTable
    examples: list[tuple[str, list[str]]]
    """For each filter and reason: a title, and the starts of some documents that it dropped."""


def cleaned_corpora(results: Results) -> list[CleanedCorpus]:
    done = {
        key: manifest
        for key, step in results.outline.steps.items()
        if step.stage == "preprocess"
        and (manifest := results.stored.current(Stored(step.stage, key)))
    }
    readers: dict[str | None, list[Manifest]] = {}
    for manifest in done.values():
        readers.setdefault(_corpus_of(manifest), []).append(manifest)
    found = []
    for key, manifest in done.items():
        own = readers.get(key, [])
        is_passed_on = own and all(one.kind in _CLEANERS for one in own)
        if manifest.kind in CLEANING_KINDS and not is_passed_on:
            stages = manifest.result["stages"]
            earlier = done.get(_corpus_of(manifest) or "")
            if earlier and manifest.kind == DEDUPLICATE.name and earlier.kind == FILTER.name:
                stages = [*earlier.result["stages"], *stages[1:]]
            shards = [one.result for one in own if one.kind == "shards"]
            # A step that arms share is named after the first, which may clean further.
            named = next((one.key for one in own if one.kind == "shards"), key)
            name = results.outline.steps[named].name
            found.append(CleanedCorpus(_stages_table(name, stages, shards), _examples(stages)))
    return found


def _corpus_of(manifest: Manifest) -> str | None:
    return (manifest.inputs.get("earlier") or manifest.inputs.get("corpus", {})).get("key")


def _total(shards: dict[str, Any], count: str) -> int:
    return sum(shards[split][count] for split in _SPLITS)


def _stages_table(
    name: str, stages: Sequence[dict[str, Any]], shards: Sequence[dict[str, Any]]
) -> TextTable:
    largest = max(shards, key=lambda one: _total(one, "bytes"), default=None)
    rate = _total(largest, "tokens") / _total(largest, "bytes") if largest else None
    lines = []
    for stage in stages:
        remarks = [f"{count:,} {reason}" for reason, count in sorted(stage["dropped"].items())]
        lines.append([
            stage["name"], f"{stage['documents']:,}", format_bytes(stage["bytes"]),
            f"≈ {stage['bytes'] * rate:,.0f}" if rate else "",
            f"{stage['bytes'] / stages[0]['bytes']:.1%}", f"{stage['rewritten']:,}",
            ", ".join(remarks),
        ])  # fmt: skip
    notes = []
    if largest:
        remarks = [f"{count:,} {reason}" for reason, count in largest["dropped"].items() if count]
        size = _total(largest, "bytes")
        lines.append([
            "tokenizing", f"{_total(largest, 'documents'):,}", format_bytes(size),
            f"{_total(largest, 'tokens'):,}", f"{size / stages[0]['bytes']:.1%}", "0",
            ", ".join(remarks),
        ])  # fmt: skip
        notes.append(
            Note(
                "≈ marks an estimate, by the last line's tokens for each byte: dropped text is not "
                "tokenized. The last line counts held-out documents and end tokens too."
            )
        )
    headings = ["after", "documents", "text", "tokens", "text left", "rewritten", "dropped"]
    return TextTable(f"Cleaning {name}", headings, lines, 1, notes)


def _examples(stages: Sequence[dict[str, Any]]) -> list[tuple[str, list[str]]]:
    return [
        (f"{stage['name']}: {reason}", texts)
        for stage in stages
        for reason, texts in sorted(stage["examples"].items())
    ]


def passes_table(results: Results) -> TextTable:
    """A line for each row of a pretraining table and each of its corpora."""
    lines = []
    for entry in (one for one in results.entries if one.built.table.section == "pretrain"):
        for row in entry.built.rows:
            passes: dict[str, list[float]] = {}
            for one in row.outcomes:
                if one.selected and one.status == "ok" and one.manifest:
                    for corpus, count in _passes(one.manifest):
                        passes.setdefault(corpus, []).append(count)
            for corpus, counts in passes.items():
                span = dict.fromkeys(f"{count:.3g}" for count in (min(counts), max(counts)))
                lines.append([entry.name, entry.built.short_name(row), corpus, " to ".join(span)])
    return TextTable("Passes over each corpus", ["entry", "arm", "corpus", "passes"], lines, 3)


def _passes(run: Manifest) -> Iterator[tuple[str, float]]:
    for index, corpus in enumerate(run.settings.get("corpus", ())):
        if blend := run.result.get("blend"):
            yield corpus, blend[index]["passes"]
        elif "epochs" in run.result:  # Pooled corpora are gone through together.
            yield corpus, run.result["epochs"]
