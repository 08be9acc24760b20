"""Settings that all training shares: optimizer, schedule, budget, precision and adapters."""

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

from makelm.config.amounts import Count
from makelm.config.schema import Distinct
from makelm.config.settings import LARGEST, InvalidSetting, Keying, OneOrMore, Settings
from makelm.errors import suggest

Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
BUDGETS = ("steps", "epochs", "tokens", "hours", "flops", "tokens_per_parameter")
"""The last two are for pretraining."""
_SCALES = ("embedding_scale", "head_scale", "vector_scale")


def training_bytes_per_weight(optimizer: str) -> int:
    """Its gradient and the optimizer's state. Adafactor's is tiny, and a plug-in's unknown."""
    return 4 + {"adamw": 8, "lamb": 8, "muon": 4, "sgd_momentum": 4}.get(optimizer, 0)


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
            hint = f"{suggest(name, cls.builtin)} Your own is written my_file.py:Name"
            raise ValueError(f"'{kind}' is not built in. {hint}")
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
        unused = self._unused()
        keyed = {name: value for name, value in super().keyed().items() if name not in unused}
        # The file enters by content, as an input.
        return keyed | {"kind": f":{self.plugin[1]}"} if self.plugin else keyed


class Optimizer(Pluggable):
    builtin: ClassVar = {
        "adamw": ("betas", "eps"),
        "sgd": (),
        "sgd_momentum": ("momentum",),
        "lamb": ("betas", "eps"),
        "adafactor": (),
        "muon": ("betas", "eps", "momentum", "reference_width", *_SCALES),
    }

    kind: str = "adamw"
    """`adamw`, `muon`, `sgd`, `sgd_momentum`, `lamb`, `adafactor`, or `my_file.py:Class`."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Decay rates of the two moments, for `adamw`, `lamb` and the AdamW within `muon`."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator, for `adamw`, `lamb` and the AdamW within `muon`."""
    momentum: Fraction = 0.9
    """For `sgd_momentum`, and for `muon`, whose default is 0.95."""
    embedding_scale: PositiveFloat = 1.0
    """For `muon`: the rate of embeddings, tied ones too, as a multiple of `learning_rate`."""
    head_scale: PositiveFloat = 1.0
    """The same for the output layer."""
    vector_scale: PositiveFloat = 1.0
    """The same for norms and biases."""
    reference_width: PositiveInt | None = None
    """For `muon`: the `hidden_size` at which the rates hold as given. At other widths those of the
    matrices and the head are scaled, so that one `learning_rate` serves all sizes."""

    @model_validator(mode="before")
    @classmethod
    def _has_muon_s_momentum(cls, value: Any) -> Any:
        value = {"kind": value} if isinstance(value, str) else value
        is_muon = isinstance(value, dict) and str(value.get("kind")).lower() == "muon"
        return {"momentum": 0.95} | value if is_muon else value


class Schedule(Pluggable):
    builtin: ClassVar = {
        "linear": (),
        "cosine": (),
        "constant": (),
        "wsd": ("cooldown_fraction", "cooldown_shape"),
        "step": ("intervals", "decay_rate"),
        "inverse_time": ("decay_rate",),
        "elastic_step_decay": (),
    }

    kind: str = "linear"
    """`linear`, `cosine`, `constant`, `wsd`, `step`, `inverse_time`, `elastic_step_decay`, or
    your own as `my_file.py:function`."""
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
    cooldown_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    """For `wsd`: the share of the schedule, at its end, over which the rate falls."""
    cooldown_shape: Literal["linear", "sqrt"] = "linear"
    """For `wsd`: the rate falls as `1 - u`, or as `1 - sqrt(u)`."""

    def cooldown_start(self, updates: int) -> int:
        """For `wsd`: how many of so many updates come before the cooldown."""
        return updates - max(1, round(self.cooldown_fraction * updates))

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
    steps: Count | None = None
    """The budget in updates. Give exactly one budget."""
    epochs: PositiveFloat | None = None
    """The budget in passes over the data."""
    tokens: Count | None = None
    """The budget in tokens, such as `2M`."""
    hours: PositiveFloat | None = None
    """The budget in training time. The schedule follows the clock; the steps are recorded."""
    log_interval: Annotated[PositiveInt | None, Keying.NEVER] = None
    """Updates between points of the loss curve. By default a hundredth of the run, at most 100."""
    checkpoint_interval: Annotated[PositiveInt | None, Keying.NEVER] = None
    """Updates between checkpoints. By default by the clock, so that saving takes about 2%."""

    @property
    def budget(self) -> str:
        """The setting that says how long to train."""
        return next(name for name in BUDGETS if getattr(self, name, None))

    @model_validator(mode="before")
    @classmethod
    def _default_budget(cls, value: Any) -> Any:
        if isinstance(value, dict) and all(value.get(name) is None for name in BUDGETS):
            return value | {"epochs": cls.default_epochs}
        return value

    @model_validator(mode="after")
    def _has_one_budget(self) -> Self:
        known = [name for name in BUDGETS if name in type(self).model_fields]
        given = [name for name in known if getattr(self, name) is not None]
        if not given:
            raise ValueError(f"say how long to train: add one of {', '.join(known)}")
        if len(given) > 1:
            raise InvalidSetting(given[1], f"give '{given[0]}' or '{given[1]}', not both")
        if getattr(self, given[0]) >= LARGEST:
            raise InvalidSetting(given[0], f"the number is too large. Use one below {LARGEST:g}")
        for name in ("warmup_steps", "decay_steps"):
            if self.hours and getattr(self.schedule, name):
                message = "a budget in hours has no known steps. Use 'warmup_fraction' alone"
                raise InvalidSetting(f"schedule.{name}", message)
        if self.schedule.min_learning_rate > self.learning_rate:
            message = f"it is above the learning rate, {self.learning_rate:g}. Lower it"
            raise InvalidSetting("schedule.min_learning_rate", message)
        return self


class Lora(Settings):
    rank: PositiveInt = 16
    """The width of each adapter."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Fraction = 0.1
    """Dropout on an adapter's input."""
    target_modules: Annotated[OneOrMore[str], Distinct] | None = None
    """Layers by the end of their names (`q_proj`; wildcards work), or `linear_qkv`, `linear_proj`,
    `linear_fc1` and `linear_fc2`. By default every linear layer but the output."""
    merge: bool = False
    """Save a whole model with the adapter added in, and the adapter in its folder `adapter`."""


class PTuning(Settings):
    virtual_tokens: PositiveInt = 50
    """Learnt embeddings placed before each prompt."""
    hidden_size: PositiveInt = 1024
    """The width of the small network that makes them."""


class LoraMethod(Settings):
    method: Literal["all_weights", "lora"] = "all_weights"
    """Train every weight, or low-rank adapters and the head on a frozen model."""
    lora: Lora = Field(default_factory=Lora)
    """For `method: lora`."""

    @property
    def saves_adapter(self) -> bool:
        """Whether the saved model is an adapter alone, which needs the model beneath it."""
        return self.method != "all_weights" and not (self.method == "lora" and self.lora.merge)

    def keyed(self) -> dict[str, Any]:
        idle = {"lora", "p_tuning"} - {self.method}
        if self.method == "all_weights":
            idle.add("method")
        return {name: value for name, value in super().keyed().items() if name not in idle}


class AnyMethod(LoraMethod):
    method: Literal["all_weights", "lora", "p_tuning"] = "all_weights"  # type: ignore[assignment]
    """Train every weight or, on a frozen model, low-rank adapters or virtual tokens."""
    p_tuning: PTuning = Field(default_factory=PTuning)
    """For `method: p_tuning`."""

    @property
    def virtual_tokens(self) -> int:
        return self.p_tuning.virtual_tokens if self.method == "p_tuning" else 0
