"""A step: one stored unit of work, named by a hash of all that decides its output."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from makelm.config.settings import Settings

Stage = Literal["download", "preprocess", "pretrain", "finetune", "evaluate", "report"]
Produces = Literal["masked LM", "causal LM", "classifier", "VAE"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class Reuse:
    """What a step may differ in from a stored twin whose files it takes over."""

    model_defaults: tuple[str, ...] = ()
    """Settings that, left out, are the starting model's own."""
    settings: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    amend: str | None = None
    """Makes up for a difference in `settings` or `roles`: see `store.reuse.amendment`."""


@dataclass(frozen=True)
class StepType:
    """What all steps of one type share. Functions are named as `module:name`, to load late."""

    name: str
    stage: Stage
    version: int
    """Goes up whenever the same settings and inputs would give another output."""
    function: str
    """Takes a `StepContext`, fills its folder and returns the result for the manifest."""
    rule: str
    """The Snakemake rule that runs it, which `rules/<stage>.smk` makes."""
    light: bool = False
    """Needs neither a compute node nor torch."""
    batched: bool = False
    """Several such steps may share one process."""
    distributed: bool = False
    """Runs a model: gets the profile's GPUs and ranks, and every rank calls `function`."""
    part_function: str | None = None
    """Run first by N parallel jobs, which leave their work in the scratch folder."""
    part_rule: str | None = None
    subfolder: str = ""
    """Where in the step's folder the outputs go, if they bear names that others chose."""
    work: str | None = None
    """Takes a `WorkCounter` and the step's `Node`, and returns its `Work` for the estimate."""
    produces: Produces | None = None
    """The model that it saves, where that is the same whatever it starts from."""
    parallelism: tuple[Literal["tensor", "pipeline"], ...] = ("tensor",)
    """How its model may be divided for training, beyond data parallelism and ZeRO."""
    reuse: Reuse = Reuse()
    shares_trunk: bool = False
    """Whether the budget shapes its pretraining only through the learning rate."""


@dataclass(frozen=True)
class Stored:
    """An input that another step makes: its folder, or `subpath` within it."""

    stage: Stage
    key: str
    subpath: str = ""


@dataclass(frozen=True)
class Local:
    """An input that is read in place: `files` under `root`, or `root` itself if it is a file."""

    root: str
    files: tuple[str, ...]
    checksums: tuple[str, ...]
    digest: str
    size_bytes: int
    listing: str = ""
    """`model` or `tokenizer` for such a folder, `code` for a model with its own code, and `modules`
    for those beside a plug-in."""


Input = Stored | Local


@dataclass(frozen=True)
class Requirement:
    """A check on one input, made at planning if it is at hand, or else right after its download."""

    role: str
    function: str
    """Takes the input's path and `arguments`, and raises `UserError`."""
    place: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    kind: StepType
    key: str
    name: str
    entry: str
    settings: dict[str, Any]
    keyed_settings: dict[str, Any]
    inputs: dict[str, Input]
    requirements: tuple[Requirement, ...] = ()
    model: str = ""
    """The model that it starts from or scores, as the study names it. Profiles may go by it."""

    @property
    def parents(self) -> list[Stored]:
        return [source for source in self.inputs.values() if isinstance(source, Stored)]

    def output(self, subpath: str = "") -> Stored:
        parts = (self.kind.subfolder, subpath)
        return Stored(self.kind.stage, self.key, "/".join(part for part in parts if part))


def make_step(
    kind: StepType,
    name: str,
    settings: Settings | Mapping[str, Any],
    inputs: Mapping[str, Input] | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    entry: str = "",
    requirements: tuple[Requirement, ...] = (),
) -> Step:
    """`extra` adds keyed values, such as the seed, to the settings."""
    if isinstance(settings, Settings):
        everything, keyed = settings.model_dump(mode="json"), settings.keyed()
    else:
        everything = keyed = json.loads(json.dumps(dict(settings)))
    everything, keyed = {**everything, **(extra or {})}, {**keyed, **(extra or {})}
    inputs = dict(inputs or {})
    key = key_of(kind, keyed, identities_of(inputs))
    return Step(kind, key, name, entry, everything, keyed, inputs, requirements)


def identities_of(inputs: Mapping[str, Input]) -> dict[str, str]:
    return {
        role: source.digest if isinstance(source, Local) else f"{source.key}/{source.subpath}"
        for role, source in inputs.items()
    }


def key_of(kind: StepType, keyed_settings: dict[str, Any], identities: dict[str, str]) -> str:
    return digest_of([kind.name, kind.version, keyed_settings, identities])


def digest_of(value: Any) -> str:
    """A hash of JSON data in which the order of keys, and `1` against `1.0`, don't count."""
    text = json.dumps(_canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _canonical(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
