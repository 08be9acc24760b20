"""The size of a model, from its settings or its config.json, without building it."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from makelm.files import read_json
from makelm.study.checks import TOKENIZER_FILES
from makelm.study.flops import GATED_TYPES, Shape
from makelm.study.pretraining import DEFAULT_POSITIONS
from makelm.workdir.cost.nodes import Node, Nodes, Source, Unknown

ASSUMED_VOCABULARY = 32_000
_TOKENIZER_BYTES_PER_ENTRY = 25
_CONFIG_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model", "dim"),
    "intermediate_size": (
        "intermediate_size", "n_inner", "d_ff", "hidden_dim", "ffn_dim", "encoder_ffn_dim",
    ),
}  # fmt: skip


@dataclass(frozen=True)
class ModelSize:
    shapes: tuple[Shape, ...]
    """One, or a VAE's encoder and decoder."""
    parameters: int

    def trained(self, settings: dict[str, Any]) -> int:
        """The parameters that a step with these settings trains."""
        shape, method = self.shapes[0], settings.get("method")
        width, inner = shape.hidden_size, shape.intermediate_size
        if method == "p_tuning":
            return int(settings["p_tuning"]["virtual_tokens"] * width)
        if method == "lora":
            share = settings["lora"]["rank"] * (5 * width + inner) / (width * (2 * width + inner))
            return int(share * (self.parameters - shape.vocab_size * width))
        return self.parameters

    def saved_bytes(self, settings: dict[str, Any]) -> int:
        """In fp32, with its tokenizer."""
        is_merged = settings.get("method") == "lora" and settings["lora"]["merge"]
        weights = self.trained(settings) + is_merged * self.parameters
        return 4 * weights + sum(tokenizer_bytes(shape.vocab_size) for shape in self.shapes)


def tokenizer_bytes(vocab_size: int) -> int:
    return _TOKENIZER_BYTES_PER_ENTRY * vocab_size


class Models:
    def __init__(self, nodes: Nodes, assumptions: dict[str, None]) -> None:
        self._nodes, self._assumptions = nodes, assumptions
        self._of_source = cache(self._resolve)
        self.vocabulary = cache(self._vocabulary)

    def of(self, node: Node) -> ModelSize:
        """The model that the step trains or runs."""
        if "model" in node.inputs:
            size = self._of_source(node.inputs.get("base", node.inputs["model"]))
            is_half = len(size.shapes) > 1 and not node.kind.startswith("vae")
            return ModelSize(size.shapes[:1], size.parameters // 2) if is_half else size
        if node.stage != "pretrain":
            raise Unknown("it runs no model")
        if node.kind != "vae":
            return self._built(node, "tokenizer")
        encoder, decoder = (
            self._of_source(node.inputs[half])
            if half in node.inputs
            else self._built(node, f"{half}_tokenizer")
            for half in ("encoder", "decoder")
        )
        shapes = (encoder.shapes[0], decoder.shapes[-1])
        return ModelSize(shapes, encoder.parameters + decoder.parameters)

    def _resolve(self, source: Source) -> ModelSize:
        if isinstance(source, Path) or self._nodes[source].stage == "download":
            return _read_model(self._nodes.files_of(source))
        node = self._nodes[source]
        if node.kind == "select":  # Any candidate may win, so the first stands for all.
            return self._of_source(next(iter(node.inputs.values())))
        return self._of_source(node.inputs["tuning"]) if "tuning" in node.inputs else self.of(node)

    def _built(self, node: Node, tokenizer: str) -> ModelSize:
        model = node.settings["model"]
        width, inner = model["hidden_size"], model["intermediate_size"]
        rotary = model["type"] in GATED_TYPES
        keys = width * (model.get("kv_heads") or model["heads"]) // model["heads"]
        multiple = model.get("vocab_multiple", 8)
        vocab_size = math.ceil(self.vocabulary(node.inputs[tokenizer]) / multiple) * multiple
        shape = Shape(model["layers"], width, inner, vocab_size, rotary, None, keys)
        layer = 2 * width * (width + keys) + (3 if rotary else 2) * width * inner
        layer += 2 * width if rotary else 9 * width + inner
        longest = model["max_positions"] or max(DEFAULT_POSITIONS, node.settings["sequence_length"])
        # Rotary types have no table of positions, and an output layer of their own.
        rows = vocab_size + (vocab_size if rotary else longest)
        head = width * width + vocab_size if node.kind == "mlm" else 0
        return ModelSize((shape,), shape.layers * layer + rows * width + head)

    def _vocabulary(self, source: Source) -> int:
        if isinstance(source, str) and (node := self._nodes[source]).stage != "download":
            if node.kind == "tokenizer":
                return int(node.result.get("vocab_size", node.settings["tokenizer"]["vocab_size"]))
            if node.stage != "preprocess":
                return self._of_source(source).shapes[0].vocab_size
            places = [node.folder] if node.manifest else list(node.inputs.values())
            source = places[0]
        with suppress(Unknown, OSError, ValueError, KeyError, TypeError):
            return _count_entries(self._nodes.files_of(source))
        note = f"{ASSUMED_VOCABULARY:,} entries in a tokenizer whose files aren't at hand"
        self._assumptions[note] = None
        return ASSUMED_VOCABULARY


def _count_entries(place: Path) -> int:
    candidates = [place] if place.is_file() else [place / name for name in TOKENIZER_FILES[:3]]
    for path in filter(Path.is_file, candidates):
        if path.suffix == ".txt":
            return path.read_bytes().count(b"\n")
        content = read_json(path)
        return len(content["model"]["vocab"] if path.name == "tokenizer.json" else content)
    return int(read_json(place / "config.json")["vocab_size"])


def _read_model(folder: Path) -> ModelSize:
    if not (folder / "config.json").exists() and (folder / "base").is_dir():
        return _read_model(folder / "base")  # An adapter.
    halves = [folder / half for half in ("encoder", "decoder") if (folder / half).is_dir()]
    try:
        shapes = tuple(_shape(read_json(part / "config.json")) for part in halves or [folder])
        return ModelSize(shapes, sum(map(_count_parameters, halves or [folder])))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise Unknown(f"the files in {folder} don't tell the model's shape") from None


def _shape(config: dict[str, Any]) -> Shape:
    layers, width, inner = (
        next((config[name] for name in names if config.get(name)), None)
        for names in _CONFIG_NAMES.values()
    )
    if not (layers and width):
        raise KeyError("layers")
    gated = config.get("model_type") in GATED_TYPES or bool(config.get("is_gated_act"))
    return Shape(int(layers), int(width), int(inner or 4 * width), int(config["vocab_size"]), gated)


def _count_parameters(folder: Path) -> int:
    count = 0
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as handle:
            length = min(int.from_bytes(handle.read(8), "little"), path.stat().st_size)
            header = json.loads(handle.read(length))
        header.pop("__metadata__", None)
        count += sum(math.prod(tensor["shape"]) for tensor in header.values())
    return count or sum(path.stat().st_size for path in folder.glob("pytorch_model*.bin")) // 4
