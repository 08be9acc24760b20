"""Which weights a tuning run trains: all of them, or an adapter on a frozen model."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from makelm.study.schema import Distinct
from makelm.study.settings import OneOrMore, Settings
from makelm.study.training import Fraction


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
