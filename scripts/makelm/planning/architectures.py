"""What a built-in architecture declares. The rest of the package knows it only by this."""

import functools
import importlib.util
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from makelm.config.architecture import Architecture
from makelm.config.settings import InvalidSetting
from makelm.errors import suggest
from makelm.planning.flops import Shape
from makelm.planning.steps import Produces
from makelm.registry import Spec, plugin_reference


@dataclass(frozen=True)
class Region:
    """A part of a layer that tensor parallelism divides, found by the names of its projections."""

    inward: tuple[str, ...]
    """In the order in which they run. Each process computes some of their outputs."""
    outward: str
    """Each process has some of its inputs, and the results are added up."""
    counts: tuple[str, ...] = ()
    """Attributes that count heads or their width."""
    fused: int = 1
    """How many projections lie side by side in an inward one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ArchitectureSpec(Spec):
    """The defaults are what is assumed of any other model type."""

    package = "makelm.models"

    model_types: tuple[str, ...] = ()
    """As transformers names them."""
    head: Produces | None = None
    """What it is pretrained as. Any shape of that is known to build, so planning doesn't try."""
    positions: Literal["learned", "rotary", "relative"] = "learned"
    head_width: int | None = None
    """Its default `head_dim`, if that is not the width over the heads."""
    gated: bool = False
    biases: bool = True
    tied_embeddings: bool = True
    dropout: Mapping[str, float] = field(default_factory=dict)
    """The rates in its config, with their defaults, if those are all one number."""
    scaled_weights: tuple[str, ...] = ()
    """Residual projections that start smaller, as in Megatron, where transformers doesn't do so."""
    fused: Mapping[str, int] = field(default_factory=dict)
    """By the end of a layer's name, how many projections lie side by side in its outputs."""
    overflows_in_fp16: bool = False
    fast_path: str | None = None
    """A `FastPath` class, as `module:name`."""
    tensor_plans: Mapping[str, tuple[Region, ...]] = field(default_factory=dict)
    """By model type."""

    def shape(self, model: Mapping[str, Any], vocab_size: int) -> Shape:
        """From a study's `model` settings."""
        width, inner = model["hidden_size"], model["intermediate_size"]
        given = (model.get("config") or {}).get("head_dim")
        head = given if type(given) is int else self.head_width or width // model["heads"]
        queries, keys = head * model["heads"], head * (model.get("kv_heads") or model["heads"])
        return Shape(model["layers"], width, inner, vocab_size, self.gated, queries, keys)

    def ties_head(self, config: Mapping[str, Any] | None) -> bool:
        """Given a study's `model.config`."""
        return bool((config or {}).get("tie_word_embeddings", self.tied_embeddings))

    def count_parameters(self, shape: Shape, positions: int) -> int:
        """Of the body and the output embeddings."""
        width = shape.hidden_size
        vectors = 9 * width + shape.intermediate_size if self.biases else 2 * width
        rows = shape.vocab_size * (1 if self.tied_embeddings else 2)
        rows += positions if self.positions == "learned" else 0
        return shape.layer_weights + shape.layers * vectors + rows * width


@functools.cache
def built_in_types() -> dict[str, ArchitectureSpec]:
    specs = ArchitectureSpec.all_built_in().values()
    return {model_type: spec for spec in specs for model_type in spec.model_types}


def architecture_of(model_type: object) -> ArchitectureSpec:
    return built_in_types().get(str(model_type)) or ArchitectureSpec()


def transformers_types(table: str) -> Collection[str]:
    """Importing it takes seconds. Empty on a launcher that leaves it to its containers."""
    if not importlib.util.find_spec("transformers"):
        return ()
    types: Collection[str] = getattr(
        importlib.import_module("transformers.models.auto.modeling_auto"), table
    )
    return types


def check_model_type(name: str, head: Produces) -> None:
    if plugin_reference(name) or architecture_of(name).head == head:
        return
    known = transformers_types(f"MODEL_FOR_{head.upper().replace(' ', '_')}_MAPPING_NAMES")
    if known and name not in known:
        hint = f"{suggest(name, known)} Your own is written my_file.py:Class"
        raise InvalidSetting("type", f"'{name}' is not a {head} in transformers. {hint}")


def check_head_width(model: Architecture) -> None:
    width = (model.config or {}).get("head_dim") or (model.hidden_size or 0) // (model.heads or 1)
    if architecture_of(model.type).positions == "rotary" and type(width) is int and width % 2:
        message = "rotary positions need an even hidden_size / heads. Change one of the two"
        raise InvalidSetting("heads", message)
