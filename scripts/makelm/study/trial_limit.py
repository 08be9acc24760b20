"""Refuses a study of too many trials by multiplying its lists, before any of them is expanded."""

import math
from collections.abc import Mapping
from typing import Any

from makelm.study.fan_out import MAX_TRIALS, Entry
from makelm.study.settings import as_list


def check_trial_count(entries: Mapping[str, Entry]) -> None:
    """Counts low where in doubt; the builder's limit on steps catches the rest."""
    made: dict[str, int] = {}

    def models_made(entry: Entry) -> int:
        if entry.name not in made:
            made[entry.name] = 1  # The builder refuses a circle, with a better message.
            names = [str(name) for name in _listed(entry, "models")]
            starts = sum(models_made(entries[name]) if name in entries else 1 for name in names)
            arms = math.prod(len(axis.levels) for axis in entry.matrix)
            made[entry.name] = max(1, starts) * arms * len(entry.fan_out.seeds)
        return made[entry.name]

    counts = {}
    for name, entry in entries.items():
        if entry.fan_out.enabled:
            cells = (
                1 if _listed(entry, "per_task") else math.prod(len(a.levels) for a in entry.grid)
            )
            is_glue = _listed(entry, "benchmark") == ["glue"]
            tasks = max(1, len(_listed(entry, "tasks"))) if is_glue else 1
            counts[name] = models_made(entry) * cells * tasks
    if (total := sum(counts.values())) > MAX_TRIALS:
        largest = entries[max(counts, key=counts.__getitem__)]
        raise largest.document.error(
            largest.address,
            f"the study has {total:,} trials, {counts[largest.name]:,} of them here, and the limit "
            f"is {MAX_TRIALS:,}. Shorten the lists, or split it into several files.",
        )


def _listed(entry: Entry, field: str) -> list[Any]:
    """Nothing where an axis may replace it."""
    if any(varied[0] == field for axis in (*entry.matrix, *entry.grid) for varied in axis.fields):
        return []
    value = entry.raw.get(field)
    return list(as_list(value)) if value else []
