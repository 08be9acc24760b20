"""Expands an entry's `matrix` and `grid` into configurations, each with its checked settings."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from makelm.config.document import Address, Document
from makelm.config.schema import FanOut
from makelm.config.settings import Settings, as_list
from makelm.config.validation import models_in, validate
from makelm.errors import UserError, suggest
from makelm.planning.runs import Labels, describe

S = TypeVar("S", bound=Settings)

MAX_TRIALS = 100_000
_OF_SECTIONS = {
    "pair_seeds": ("pretrain",),
    "prune": ("pretrain", "finetune"),
    "hyperparameters_from": ("pretrain", "finetune"),
}


@dataclass(frozen=True)
class Override:
    field: tuple[str, ...]
    value: Any
    origin: Address
    """Where the document says so."""


@dataclass(frozen=True)
class Axis:
    name: str
    origin: Address
    levels: list[tuple[Any, list[Override]]]
    grids: dict[str, tuple["Axis", ...]] = dataclasses.field(default_factory=dict)
    """For a matrix, by the `repr` of a bundle's name: its own grid."""

    # Cached, since they are asked for once for each arm.
    @cached_property
    def by_label(self) -> dict[str, list[Override]]:
        return {repr(label): overrides for label, overrides in reversed(self.levels)}

    @cached_property
    def fields(self) -> set[tuple[str, ...]]:
        return {override.field for _, overrides in self.levels for override in overrides}


@dataclass(frozen=True, eq=False)
class Config(Generic[S]):
    settings: S
    arm: Labels
    grid: Labels
    entry: "Entry"
    overrides: tuple[Override, ...]
    grid_overrides: tuple[Override, ...] = ()
    """Those of them that come from the grid."""

    def with_grid_of(self, other: "Config[Any]") -> "Config[S]":
        """This one with what the grid of another entry sets in `other`. It keeps its labels."""
        entry, taken = self.entry, other.grid_overrides
        for axis in entry.matrix:
            if clash := axis.fields & {override.field for override in taken}:
                hint = "Set it in one place."
                message = f"'{'.'.join(min(clash))}' comes from '{other.entry.name}'. {hint}"
                raise entry.document.error(axis.origin, message)
        return entry.config(type(self.settings), self.overrides, taken, self.arm, self.grid)

    def locate(self, field: Address) -> Address:
        """Where the document sets `field` for this configuration."""
        for override in reversed(self.overrides):
            if field[: len(override.field)] == override.field:
                return (*override.origin, *field[len(override.field) :])
        for override in reversed(self.overrides):
            if field and override.field[: len(field)] == field:
                return override.origin
        return (*self.entry.address, *field)

    def place(self, *field: str | int) -> str:
        return self.entry.document.place(self.locate(field))

    def error(self, field: str | Address, message: str) -> UserError:
        address = tuple(field.split(".")) if isinstance(field, str) else field
        return UserError(f"{self.place(*address)}: {message}")


@dataclass(frozen=True)
class Entry:
    """One named entry of `pretrain`, `finetune` or `evaluate`."""

    document: Document
    section: str
    name: str
    fan_out: FanOut
    base: tuple[Override, ...]
    matrix: tuple[Axis, ...]
    grid: tuple[Axis, ...]
    made_configs: list[Config[Any]]
    """All configurations so far, those of its `specialised` forms included."""
    settings_class: type[Any] | None = None
    """A plug-in's, in place of the class that the planner asks for and that it derives from."""
    settled: frozenset[str] = frozenset()
    """What a `specialised` form fixes or varies itself, so that no arm's grid does."""

    @classmethod
    def read(cls, document: Document, section: str, name: str) -> "Entry":
        address, raw = (section, name), document.data[section][name]
        shared = {key: value for key, value in raw.items() if key in FanOut.model_fields}
        fan_out = validate(FanOut, shared, document, address)
        for key in _OF_SECTIONS.keys() & shared.keys():
            if section not in _OF_SECTIONS[key]:
                message = f"it is for entries under {' or '.join(_OF_SECTIONS[key])}. Remove it."
                raise document.error((*address, key), message)
        own = {key: value for key, value in raw.items() if key not in shared}
        return cls(
            document,
            section,
            name,
            fan_out,
            tuple(overrides_from(own, address)),
            tuple(
                _with_own_grids(document, axis)
                for axis in read_axes(document, (*address, "matrix"), fan_out.matrix)
            ),
            read_axes(document, (*address, "grid"), fan_out.grid),
            [],
        )

    @property
    def address(self) -> Address:
        return (self.section, self.name)

    @property
    def raw(self) -> dict[str, Any]:
        """Its settings as the file has them, unchecked and without any axis applied."""
        raw: dict[str, Any] = self.document.data[self.section][self.name]
        return raw

    def varies(self, field: str) -> bool:
        axes = (*self.matrix, *self.grid, *self._own_axes)
        return any(one[0] == field for axis in axes for one in axis.fields)

    @property
    def _own_axes(self) -> list[Axis]:
        """Of all arms' own grids."""
        return [own for axis in self.matrix for grid in axis.grids.values() for own in grid]

    def grid_of(self, arm: Labels) -> tuple[Axis, ...]:
        """The entry's grid with the arm's own axes, which replace those of the same name."""
        grids = (axis.grids.get(repr(arm[axis.name]), ()) for axis in self.matrix)
        own = [axis for grid in grids for axis in grid if axis.name not in self.settled]
        names = {axis.name for axis in own}
        return (*(axis for axis in self.grid if axis.name not in names), *own)

    def listed(self, field: str) -> list[Any]:
        """A setting's unchecked values, or nothing where an axis may replace it."""
        value = None if self.varies(field) else self.raw.get(field)
        return list(as_list(value)) if value else []

    def specialised(self, raw: dict[str, Any], address: Address) -> "Entry":
        """This entry with other settings or grid axes for one case, such as one task."""
        raw = dict(raw)
        grid = validate(FanOut, {"grid": raw.pop("grid", {})}, self.document, address).grid
        fixed = overrides_from(raw, address)
        for axis in self.matrix:
            if clash := axis.fields & {override.field for override in fixed}:
                field = ".".join(min(clash))
                message = f"'{field}' varies in the entry's matrix, so it can't be fixed here."
                raise self.document.error((*address, field), message)
        own = read_axes(self.document, (*address, "grid"), grid)
        replaced = {axis.name for axis in own} | {".".join(override.field) for override in fixed}
        kept = [axis for axis in self.grid if axis.name not in replaced]
        settled = self.settled | replaced
        return replace(self, base=(*self.base, *fixed), grid=(*kept, *own), settled=settled)

    def arms(self, model: type[S]) -> list[list[Config[S]]]:
        """For each arm of the matrix, its configurations of the grid."""
        model = self.settings_class or model
        self._check_axes(model, self.grid)
        arms = [self._configs(model, arm, overrides) for arm, overrides in _product(self.matrix)]
        self._check_distinct([configs[0] for configs in arms], "matrix")
        return arms

    def scored_configs(self, model: type[S]) -> list[Config[S]]:
        """Each arm's one configuration, for an entry that scores models as they are."""
        if self.grid or self._own_axes:
            reason = "nothing is trained here, so nothing is selected"
            raise self.document.error(
                (*self.address, "grid"), f"{reason}. Compare settings under 'matrix'."
            )
        return [config for (config,) in self.arms(model)]

    def configs(self, model: type[S], arm: Labels) -> list[Config[S]]:
        """The configurations of one arm."""
        self._check_axes(model, self.grid)
        overrides = [item for axis in self.matrix for item in axis.by_label[repr(arm[axis.name])]]
        return self._configs(model, arm, overrides)

    def _configs(
        self, model: type[S], arm: Labels, arm_overrides: list[Override]
    ) -> list[Config[S]]:
        if (axes := self.grid_of(arm)) != self.grid:
            self._check_axes(model, axes, arm)
        configs = [
            self.config(model, (*self.base, *arm_overrides), tuple(overrides), arm, grid)
            for grid, overrides in _product(axes)
        ]
        self._check_distinct(configs, "grid")
        self.made_configs.extend(configs)
        return configs

    def config(
        self,
        model: type[S],
        of_arm: tuple[Override, ...],
        of_grid: tuple[Override, ...],
        arm: Labels,
        grid: Labels,
    ) -> Config[S]:
        raw: dict[str, Any] = {}
        overrides = (*of_arm, *of_grid)
        for override in overrides:
            raw = _laid_over(model, raw, override.field, override.value)
        unchecked: Config[Any] = Config(None, arm, grid, self, overrides)
        shared = tuple(FanOut.model_fields)
        settings = validate(model, raw, self.document, unchecked.locate, shared)
        return Config(settings, arm, grid, self, overrides, of_grid)

    def _check_axes(
        self, model: type[Settings], grid: tuple[Axis, ...], arm: Labels | None = None
    ) -> None:
        """With `arm`, of that one alone: other arms may fix what its own grid varies."""
        matrix = [
            replace(axis, levels=[(None, axis.by_label[repr(arm[axis.name])])]) if arm else axis
            for axis in self.matrix
        ]
        axes = (*matrix, *grid)
        size = math.prod(len(axis.levels) for axis in axes) * len(self.fan_out.seeds)
        if size > MAX_TRIALS:
            message = f"{size:,} trials, and the limit is {MAX_TRIALS:,}. Shorten the lists."
            raise self.document.error(self.address, message)
        for first, second in itertools.combinations(axes, 2):
            if first.name == second.name or first.fields & second.fields:
                message = (
                    f"sets what the axis '{first.name}' sets too. Vary a setting in one place."
                )
                raise self.document.error(second.origin, message)
        for axis in axes:
            for field, *_ in axis.fields:
                if field in ("seed", *FanOut.model_fields, "objective", "benchmark"):
                    hint = "Use 'seeds'." if field.startswith("seed") else "Use a second entry."
                    raise self.document.error(axis.origin, f"'{field}' can't be an axis. {hint}")
                if field not in model.model_fields:
                    hint = suggest(field, model.model_fields)
                    raise self.document.error(axis.origin, f"unknown key '{field}'. {hint}")

    def _check_distinct(self, configs: list[Config[S]], where: str) -> None:
        seen: dict[str, Labels] = {}
        for config in configs:
            labels = config.grid if where == "grid" else config.arm
            first = seen.setdefault(config.settings.model_dump_json(), labels)
            if first is not labels:
                message = f"{describe(first)} and {describe(labels)} are the same. Keep one."
                raise self.document.error((*self.address, where), message)


def overrides_from(settings: dict[str, Any], origin: Address) -> list[Override]:
    return [
        Override(tuple(name.split(".")), value, (*origin, name)) for name, value in settings.items()
    ]


def read_axes(document: Document, origin: Address, axes: dict[str, Any]) -> tuple[Axis, ...]:
    return tuple(_read_axis(document, (*origin, name), name, axes[name]) for name in axes)


def _read_axis(document: Document, origin: Address, name: str, values: Any) -> Axis:
    if values is None or values in ([], {}):
        raise document.error(origin, "the axis is empty. List its values.")
    if not isinstance(values, dict):
        field = tuple(name.split("."))
        levels = [
            (_label(value), [Override(field, value, (*origin, index))])
            for index, value in enumerate(as_list(values))
        ]
        return Axis(name, origin, levels)
    levels = []
    for label, bundle in values.items():
        if not isinstance(bundle, dict | None):
            hint = f"For a nested setting write '{name}.{label}: [...]'."
            raise document.error((*origin, label), f"a bundle is a group of settings. {hint}")
        levels.append((label, overrides_from(bundle or {}, (*origin, label))))
    return Axis(name, origin, levels)


def _with_own_grids(document: Document, axis: Axis) -> Axis:
    """A matrix's axis, with each bundle's `grid` set apart from its settings."""
    levels, grids = [], {}
    for label, overrides in axis.levels:
        own = (*axis.origin, label, "grid")
        for override in (one for one in overrides if one.origin == own):
            grid = validate(FanOut, {"grid": override.value}, document, own[:-1]).grid
            grids[repr(label)] = read_axes(document, own, grid)
        levels.append((label, [one for one in overrides if one.origin != own]))
    return replace(axis, levels=levels, grids=grids)


def _label(value: Any) -> Any:
    if isinstance(value, list):
        return "+".join(str(_label(item)) for item in value)
    if isinstance(value, dict):
        return " ".join(f"{name}:{_label(item)}" for name, item in value.items())
    return json.dumps(value) if value is None or isinstance(value, bool) else value


def _product(axes: tuple[Axis, ...]) -> Iterator[tuple[Labels, list[Override]]]:
    for levels in itertools.product(*(axis.levels for axis in axes)):
        labels = {axis.name: label for axis, (label, _) in zip(axes, levels, strict=True)}
        yield labels, [override for _, overrides in levels for override in overrides]


def _laid_over(model: type[Settings] | None, base: Any, field: tuple[str, ...], value: Any) -> Any:
    """`base` with `field` set. Groups of settings merge, also where one is in its short form."""
    if model is not None and model.shorthand:
        base = {model.shorthand: base} if isinstance(base, str) else base
        value = {model.shorthand: value} if isinstance(value, str) and not field else value
    if not field:
        if not (isinstance(base, dict) and isinstance(value, dict)):
            return value
        for name, item in value.items():
            base = _laid_over(model, base, (name,), item)
        return base
    merged = dict(base) if isinstance(base, dict) else {}
    info = model.model_fields.get(field[0]) if model else None
    inner = next(models_in(info.annotation), None) if info else None
    inner_model = inner if inner and issubclass(inner, Settings) else None
    merged[field[0]] = _laid_over(inner_model, merged.get(field[0]), field[1:], value)
    return merged
