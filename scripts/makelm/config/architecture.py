"""The `model` settings of a pretraining entry: its type and size, or a checkpoint to continue."""

from typing import Annotated, Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError, model_validator

from makelm.config.settings import InvalidSetting, Keying, Settings
from makelm.config.training import Fraction
from makelm.registry import plugin_reference

# Layers, width and heads: Turc et al. 2019 (tiny to medium) and Devlin et al. 2019.
SIZES = {
    "tiny": (2, 128, 2),
    "mini": (4, 256, 4),
    "small": (4, 512, 8),
    "medium": (8, 512, 8),
    "base": (12, 768, 12),
    "large": (24, 1024, 16),
}
SHAPE = ("layers", "hidden_size", "heads")
HEAD_WIDTH = 64
_WIDTH = TypeAdapter(PositiveInt)


class Architecture(Settings):
    shorthand = "size"

    checkpoint: Annotated[str | None, Keying.NEVER] = None
    """A model to continue from, with its shape and tokenizer: an entry, `hf://...` or a folder."""
    type: str = "bert"
    """A `transformers` model type, or your own as `my_file.py:Class`."""
    size: Annotated[
        Literal["tiny", "mini", "small", "medium", "base", "large"] | None, Keying.NEVER
    ] = None
    """A preset for `layers`, `hidden_size` and `heads`, each of which may still be given."""
    layers: PositiveInt | None = None
    """The number of transformer layers."""
    hidden_size: PositiveInt | None = None
    """The width."""
    heads: PositiveInt | None = None
    """Attention heads. By default one for each 64 of the width."""
    intermediate_size: PositiveInt | None = None
    """The feed-forward width. By default four times the width."""
    max_positions: PositiveInt | None = None
    """The longest input that the model will ever take. By default 512, or the sequence length."""
    dropout: Fraction | None = None
    """Sets every dropout rate. By default the model type's own: 0.1 for BERT and GPT-2."""
    init_std: PositiveFloat | None = None
    """The standard deviation of the initial weights. By default the model type's own."""
    config: dict[str, Any] | None = None
    """Further fields of the `transformers` config, by their own names."""

    @model_validator(mode="before")
    @classmethod
    def _fill_shape(cls, value: Any) -> Any:
        value = {"size": value} if isinstance(value, str) else value
        if not isinstance(value, dict) or value.get("checkpoint"):
            return value
        given = {name: item for name, item in value.items() if item is not None}
        filled = dict(zip(SHAPE, SIZES.get(str(value.get("size")), ()), strict=False)) | given
        try:  # As the field itself will read it: 512.0 and "512" are widths too.
            width = _WIDTH.validate_python(filled.get("hidden_size"))
        except ValidationError:
            return filled
        filled.setdefault("heads", max(1, width // HEAD_WIDTH))
        filled.setdefault("intermediate_size", 4 * width)
        return filled

    @model_validator(mode="after")
    def _is_buildable(self) -> Self:
        if not self.from_scratch:
            for name in self.fixed_by_checkpoint():
                if getattr(self, name) != self.__class__.model_fields[name].get_default():
                    raise InvalidSetting(name, "a checkpoint has its own. Remove one of the two")
            return self
        if not (self.layers and self.hidden_size and self.heads):
            sizes = ", ".join(SIZES)
            raise ValueError(
                f"give a 'size' ({sizes}), 'layers' and 'hidden_size', or a 'checkpoint'"
            )
        width, heads = self.hidden_size, self.heads
        if width % heads:
            divisors = [count for count in range(1, min(width, 4096) + 1) if width % count == 0]
            nearest_heads = min(divisors, key=lambda count: abs(count - heads))
            nearest_width = max(heads, round(width / heads) * heads)
            hint = f"Use heads: {nearest_heads}, or hidden_size: {nearest_width}"
            raise InvalidSetting(
                "heads", f"hidden_size {width} doesn't divide by {heads} heads. {hint}"
            )
        return self

    def keyed(self) -> dict[str, Any]:
        """A plug-in's file enters by content, as an input."""
        plugin = plugin_reference(self.type)
        return super().keyed() | ({"type": f":{plugin[1]}"} if plugin else {})

    @property
    def from_scratch(self) -> bool:
        return not self.checkpoint

    @classmethod
    def fixed_by_checkpoint(cls) -> tuple[str, ...]:
        return ("type", "size", *SHAPE, "intermediate_size", "max_positions", "init_std")
