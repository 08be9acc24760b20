"""Names the settings that an entry is given and has no use for.

They harm no result, so they get a warning: at planning, and beneath the entry's table. A setting
that one of the entry's arms or configurations uses is not idle.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from makelm.config.architecture import SHAPE, SIZES
from makelm.config.document import Address
from makelm.config.settings import Settings
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry

_FOR_CORPORA = (
    "documents", "text_column", "max_documents", "max_words", "filters", "deduplicate", "split",
    "files", "max_tokens",
)  # fmt: skip


@dataclass(frozen=True)
class Idle:
    setting: str
    """Dotted, if it is within a group."""
    reason: str
    holds: Callable[[Builder, Config[Any]], object]


def idle_when(setting: str, reason: str, holds: Callable[[Any], object]) -> Idle:
    """For a setting whose use depends only on the configuration's other settings."""
    return Idle(setting, reason, lambda _, config: holds(config.settings))


def _replaces_its_size(given: Any) -> bool:
    preset = zip(SHAPE, SIZES[given.model.size], strict=True)
    return all(getattr(given.model, name) != value for name, value in preset)


# These hold for every entry that has such a setting. A spec's `Section` adds its own.
_SHARED = (
    idle_when("model.size", "layers, hidden_size and heads replace it", _replaces_its_size),
    idle_when("lora", "it is for 'method: lora'", lambda given: given.method != "lora"),
    idle_when("p_tuning", "it is for 'method: p_tuning'", lambda given: given.method != "p_tuning"),
    idle_when(
        "schedule.min_learning_rate",
        "a constant rate doesn't decay",
        lambda given: given.schedule.kind == "constant",
    ),
    idle_when(
        "schedule.decay_steps",
        "a constant rate doesn't decay",
        lambda given: (
            given.schedule.kind == "constant"
            and (given.schedule.warmup_steps is not None or not given.schedule.warmup_fraction)
        ),
    ),
)


def warn_of_idle_settings(
    builder: Builder, entry: Entry, own: tuple[Idle, ...], *, reads_corpus: bool
) -> None:
    """Call once the entry is planned."""
    found = list(_of_entry(builder, entry, (*_SHARED, *own)))
    found += () if reads_corpus else _of_datasets(builder, entry)
    entry.made_configs.clear()
    if not found:
        return
    for address, _, reason in found:
        place = builder.document.place(address)
        builder.warn(f"{place}: this has no effect on '{entry.name}': {reason}.")
    notices = [f"'{setting}' had no effect: {reason}." for _, setting, reason in found]
    builder.tables[:] = [
        replace(table, notices=(*table.notices, *notices)) if table.entry == entry.name else table
        for table in builder.tables
    ]


def _of_entry(
    builder: Builder, entry: Entry, rules: tuple[Idle, ...]
) -> Iterator[tuple[Address, str, str]]:
    if entry.section == "evaluate" and entry.fan_out.seeds != [0]:
        yield (*entry.address, "seeds"), "seeds", "a model is scored once, as it is"
    if entry.fan_out.prune and not any(config.grid for config in entry.made_configs):
        yield (*entry.address, "prune"), "prune", "there is no 'grid' to prune"
    for rule in rules:
        path = tuple(rule.setting.split("."))
        configs = [config for config in entry.made_configs if _is_given(config.settings, path)]
        if configs and all(rule.holds(builder, config) for config in configs):
            yield configs[0].locate(path), rule.setting, rule.reason


def _of_datasets(builder: Builder, entry: Entry) -> Iterator[tuple[Address, str, str]]:
    """Which settings fit a corpus's format shows only once its files are read."""
    names = dict.fromkeys(getattr(config.settings, "dataset", "") for config in entry.made_configs)
    for name in filter(builder.study.datasets.__contains__, names):
        for setting in _FOR_CORPORA:
            if _is_given(builder.study.datasets[name], (setting,)):
                yield ("datasets", name, setting), setting, "it is for a corpus, not for examples"


def _is_given(settings: Settings, path: tuple[str, ...]) -> bool:
    """Whether it is written, and not as its default."""
    name, *rest = path
    if name not in settings.model_fields_set:
        return False
    value = getattr(settings, name)
    if rest:
        return isinstance(value, Settings) and _is_given(value, tuple(rest))
    default = type(settings).model_fields[name].get_default(call_default_factory=True)
    if isinstance(value, Settings) and isinstance(default, Settings):
        return value.model_dump() != default.model_dump()
    return bool(value != default)
