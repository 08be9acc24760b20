"""All that a study has found so far, read from the store once for every format."""

from collections import defaultdict
from dataclasses import dataclass

from makelm.reporting.runs import Outcome, Results
from makelm.reporting.sheets import EntryResults, entry_results
from makelm.reporting.tables import build_table
from makelm.store.store import Store
from makelm.study.builder import Outline


@dataclass(frozen=True)
class Findings:
    outline: Outline
    results: Results
    outcomes: list[Outcome]
    entries: list[EntryResults]

    @property
    def num_unfinished(self) -> int:
        """Runs that are missing or stale, or that wait for their grid's selection."""
        return sum(
            outcome.status in ("missing", "stale") or outcome.awaits_selection
            for outcome in self.outcomes
        )

    @property
    def partial_note(self) -> str:
        if not self.num_unfinished:
            return ""
        done = sum(outcome.status not in ("missing", "stale") for outcome in self.outcomes)
        return (
            f"Partial results: {done} of {len(self.outcomes)} runs have ended. "
            "Means, selections and p-values may still change."
        )


def gather_findings(outline: Outline, store: Store) -> Findings:
    results = Results(store)
    outcomes = [results.outcome(run) for run in outline.runs]
    by_entry = defaultdict(list)
    for outcome in outcomes:
        by_entry[outcome.run.entry].append(outcome)
    tables = [build_table(table, by_entry[table.entry]) for table in outline.tables]
    baseline = outline.report["baseline"]
    entries = [entry_results(built, tables, baseline, results) for built in tables]
    return Findings(outline, results, outcomes, entries)
