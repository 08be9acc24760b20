"""What `--only` names: an entry, one of its arms, or one cell of its table."""

import re
from collections.abc import Iterable

from makelm.errors import UserError, name_some, suggest
from makelm.planning.graph import Graph
from makelm.planning.runs import Labels, Run, in_arm, split_arm
from makelm.planning.specs import SELECTORS

_MAX_LEVELS = 20


def named_steps(graph: Graph, only: Iterable[str]) -> set[str]:
    """The keys of the named runs. A grid's selection is among them only with all of its trials."""
    runs, keys = [], set()
    for written in only:
        entry, levels = split_arm(written.rstrip("/"))
        try:
            for axis in levels:
                if len(re.findall(rf"[/,]\s*{re.escape(axis)}=", written)) > 1:
                    raise UserError(f"it names '{axis}' twice. Give --only once for each level.")
            runs += _runs_named(graph, entry, levels)
        except UserError as error:
            raise UserError(f"--only {written}: {error}") from None
        for table in graph.outline.tables:
            if table.entry == entry and not levels:
                keys |= {source.key for source in table.files.values()}
    keys |= {run.step.key for run in runs}
    lacking = {run.selection for run in graph.outline.runs if run.step.key not in keys}
    return keys | {one.key for one in {run.selection for run in runs} - lacking if one}


def with_ancestors(graph: Graph, keys: Iterable[str]) -> set[str]:
    found = set(keys)
    for key, step in reversed(graph.steps.items()):
        if key in found:
            found.update(parent.key for parent in step.parents)
    return found


def _runs_named(graph: Graph, entry: str, levels: Labels) -> list[Run]:
    entries = [table.entry for table in graph.outline.tables]
    name, _, rest = entry.partition("/")
    if name not in entries:
        if any(name in getattr(graph.study, section) for section in SELECTORS):
            raise UserError(f"the entry '{name}' has enabled: false. Enable it.")
        hint = suggest(name, entries)
        listed = f" Choose from: {', '.join(entries)}." * hint.startswith("Did you mean")
        raise UserError(f"the study has no entry '{name}'. {hint}{listed}")
    runs = [run for run in graph.outline.runs if run.entry == name]
    try:
        if rest:
            raise UserError(f"write each level with its axis, as in {name}/AXIS={rest}.")
        return in_arm(runs, _labels, levels)
    except UserError as error:
        raise UserError(f"{error}\n{_choices(name, runs)}") from None


def _labels(run: Run) -> Labels:
    task = {"task": run.task} if run.task else {}
    return {"model": run.model, **task, **run.arm, **run.grid, **run.seeds}


def _choices(entry: str, runs: list[Run]) -> str:
    levels: dict[str, dict[str, None]] = {}
    for run in runs:
        for axis, level in _labels(run).items():
            levels.setdefault(axis, {})[str(level)] = None
    lines = [f"  {axis}: {name_some(list(own), _MAX_LEVELS)}" for axis, own in levels.items()]
    return "\n".join([f"The axes of '{entry}', to write as {entry}/AXIS=LEVEL:", *lines])
