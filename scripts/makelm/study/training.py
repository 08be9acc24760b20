"""Settings that all training shares: optimizer, schedule, budget and precision."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from makelm.errors import suggest
from makelm.study.settings import InvalidSetting, Keying, Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
BUDGETS = ("steps", "epochs", "tokens", "hours")


class Pluggable(Settings):
    """A built-in `kind`, or a user's own as `my_file.py:Name`."""

    shorthand = "kind"
    builtin: ClassVar[dict[str, tuple[str, ...]]]
    """Each built-in kind, with the fields that only some kinds use."""

    kind: str
    options: dict[str, Any] | None = None
    """Keyword arguments for your own class or function."""

    @field_validator("kind")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if re.fullmatch(r".+\.py:\w+", kind):
            return kind
        name = kind.lower().replace("-", "_")
        if name not in cls.builtin:
            cure = f"{suggest(name, cls.builtin)} Your own is written my_file.py:Name"
            raise ValueError(f"'{kind}' is not built in. {cure}")
        return name

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        for name in self._unused():
            if getattr(self, name) != type(self).model_fields[name].get_default():
                raise InvalidSetting(name, f"{self.kind} has no use for '{name}'. Remove it")
        return self

    def _unused(self) -> list[str]:
        optional = {"options", *(name for names in self.builtin.values() for name in names)}
        return sorted(optional - set(self.builtin.get(self.kind, ("options",))))

    @property
    def plugin(self) -> tuple[str, str] | None:
        """The file and the name within it, if the kind is a user's own."""
        file, _, name = self.kind.rpartition(":")
        return (file, name) if file else None

    def keyed(self) -> dict[str, Any]:
        keyed = {
            name: value for name, value in super().keyed().items() if name not in self._unused()
        }
        # The file enters by content, as an input.
        return keyed | {"kind": f":{self.plugin[1]}"} if self.plugin else keyed


class Optimizer(Pluggable):
    builtin: ClassVar = {
        "adamw": ("betas", "eps"),
        "sgd": (),
        "sgd_momentum": ("momentum",),
        "lamb": ("betas", "eps"),
        "adafactor": (),
    }

    kind: str = "adamw"
    """`adamw`, `sgd`, `sgd_momentum`, `lamb`, `adafactor`, or your own as `my_file.py:Class`."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Decay rates of the two moments, for `adamw` and `lamb`."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator, for `adamw` and `lamb`."""
    momentum: Fraction = 0.9
    """For `sgd_momentum`."""


class Schedule(Pluggable):
    builtin: ClassVar = {
        "linear": (),
        "cosine": (),
        "constant": (),
        "step": ("intervals", "decay_rate"),
        "inverse_time": ("decay_rate",),
        "elastic_step_decay": (),
    }

    kind: str = "linear"
    """`linear`, `cosine`, `constant`, `step`, `inverse_time`, `elastic_step_decay`, or your own
    as `my_file.py:function`."""
    warmup_fraction: Annotated[float, Field(ge=0, le=1)] = 0.06
    """The share of the schedule over which the rate rises from zero."""
    warmup_steps: NonNegativeInt | None = None
    """Warmup as a number of updates, in place of `warmup_fraction`."""
    decay_steps: PositiveInt | None = None
    """The length of the schedule, warmup included, if it is not that of the run."""
    min_learning_rate: NonNegativeFloat = 0.0
    """The rate that the decay ends at."""
    intervals: PositiveInt = 4
    """For `step`: the number of equal intervals, each with its own rate."""
    decay_rate: PositiveFloat = 2.0
    """For `step`, the divisor between intervals. For `inverse_time`, lambda in
    `lr / (1 + lr * t * lambda)`."""

    @model_validator(mode="after")
    def _has_one_warmup(self) -> Self:
        default = type(self).model_fields["warmup_fraction"].get_default()
        if self.warmup_steps is not None and self.warmup_fraction != default:
            raise InvalidSetting("warmup_steps", "give this or 'warmup_fraction', not both")
        return self


class Training(Settings):
    default_epochs: ClassVar[float | None] = None
    """The budget of an entry that gives none."""

    batch_size: PositiveInt = 32
    """Examples in one update, over all processes."""
    learning_rate: PositiveFloat = 1e-4
    """The peak rate."""
    optimizer: Optimizer = Field(default_factory=Optimizer)
    """A name, or a group of settings."""
    schedule: Schedule = Field(default_factory=Schedule)
    """A name, or a group of settings."""
    weight_decay: NonNegativeFloat = 0.01
    """Applied to matrices, never to biases or norms."""
    clip_grad_norm: NonNegativeFloat = 1.0
    """The limit on the gradient's global L2 norm; 0 turns clipping off."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""
    steps: PositiveInt | None = None
    """The budget in updates. Give one of `steps`, `epochs`, `tokens` and `hours`."""
    epochs: PositiveFloat | None = None
    """The budget in passes over the data."""
    tokens: PositiveInt | None = None
    """The budget in tokens."""
    hours: PositiveFloat | None = None
    """The budget in training time. The schedule follows the clock; the steps are recorded."""
    log_interval: Annotated[PositiveInt | None, Keying.NEVER] = None
    """Updates between points of the loss curve. By default a hundredth of the run, at most 100."""
    checkpoint_interval: Annotated[PositiveInt | None, Keying.NEVER] = None
    """Updates between checkpoints. By default by the clock, so that saving takes about 2%."""

    @model_validator(mode="before")
    @classmethod
    def _default_budget(cls, value: Any) -> Any:
        if isinstance(value, dict) and all(value.get(name) is None for name in BUDGETS):
            return value | {"epochs": cls.default_epochs}
        return value

    @model_validator(mode="after")
    def _has_one_budget(self) -> Self:
        given = [name for name in BUDGETS if getattr(self, name) is not None]
        if not given:
            raise ValueError(f"say how long to train: add one of {', '.join(BUDGETS)}")
        if len(given) > 1:
            raise InvalidSetting(given[1], f"give '{given[0]}' or '{given[1]}', not both")
        for name in ("warmup_steps", "decay_steps"):
            if self.hours and getattr(self.schedule, name):
                message = "a budget in hours has no known steps. Use 'warmup_fraction' alone"
                raise InvalidSetting(f"schedule.{name}", message)
        if self.schedule.min_learning_rate > self.learning_rate:
            message = f"it is above the learning rate, {self.learning_rate:g}. Lower it"
            raise InvalidSetting("schedule.min_learning_rate", message)
        return self
