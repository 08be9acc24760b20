"""The size of a model, from its settings or its config.json, without building it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from makelm.cost.nodes import Node, Nodes, Source, Unknown
from makelm.files import read_json
from makelm.planning.architectures import architecture_of
from makelm.planning.flops import Flops, Shape
from makelm.planning.model_checks import TOKENIZER_FILES
from makelm.planning.model_files import count_parameters
from makelm.planning.pretraining import DEFAULT_POSITIONS
from makelm.plugins import load_function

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
        self._plugins: dict[str, tuple[int, Flops | None]] = {}
        self.of_source = cache(self._resolve)
        self.vocabulary = cache(self._vocabulary)

    def of(self, node: Node) -> ModelSize:
        """The model that the step trains or runs."""
        if "model" in node.inputs:
            size = self.of_source(node.inputs.get("base", node.inputs["model"]))
            is_half = len(size.shapes) > 1 and node.type.produces != "VAE"
            return ModelSize(size.shapes[:1], size.parameters // 2) if is_half else size
        if node.stage != "pretrain":
            raise Unknown("it runs no model")
        if node.type.produces != "VAE":
            return self._built(node, "tokenizer")
        encoder, decoder = (
            self.of_source(node.inputs[half])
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
            return self.of_source(next(iter(node.inputs.values())))
        return self.of_source(node.inputs["tuning"]) if "tuning" in node.inputs else self.of(node)

    def _built(self, node: Node, tokenizer: str) -> ModelSize:
        model = node.settings["model"]
        spec = architecture_of(model["type"])
        multiple = model.get("vocab_multiple", 8)
        vocab_size = math.ceil(self.vocabulary(node.inputs[tokenizer]) / multiple) * multiple
        shape = spec.shape(model, vocab_size)
        if "architecture" in node.inputs:
            parameters, flops = self._counted(node, vocab_size)
            return ModelSize((replace(shape, counted=flops),), parameters)
        spec = replace(spec, tied_embeddings=spec.ties_head(model["config"]))
        longest = model["max_positions"] or max(DEFAULT_POSITIONS, node.settings["sequence_length"])
        head = shape.hidden_size**2 + vocab_size if node.type.produces == "masked LM" else 0
        return ModelSize((shape,), spec.count_parameters(shape, longest) + head)

    def _counted(self, node: Node, vocab_size: int) -> tuple[int, Flops]:
        """A plug-in's parameters and FLOPs. Its file may have changed since a finished step ran."""
        uncounted = Unknown(f"the operations of {node.settings['model']['type']} can't be counted")
        if node.manifest:
            if not (training := node.manifest.measurements.get("model_flops_per_token")):
                raise uncounted
            head = 2 * node.settings["model"]["hidden_size"] * vocab_size
            return node.result["parameters"], Flops(training / 3 - head, head)
        settings = {name: node.settings[name] for name in ("model", "sequence_length")}
        arguments = (
            settings,
            node.inputs["architecture"],
            node.type.produces == "causal LM",
            vocab_size,
        )
        if (request := repr(arguments)) not in self._plugins:
            self._plugins[request] = (0, None)
            with suppress(Exception):  # Planning's trial has shown any mistake.
                count = load_function("makelm.models.new_models:count_plugin")
                self._plugins[request] = count(*arguments)
        parameters, flops = self._plugins[request]
        if flops is None:
            raise uncounted
        return parameters, flops

    def _vocabulary(self, source: Source) -> int:
        if isinstance(source, str) and (node := self._nodes[source]).stage != "download":
            if node.kind == "tokenizer":
                return int(node.result.get("vocab_size", node.settings["tokenizer"]["vocab_size"]))
            if node.stage != "preprocess":
                return self.of_source(source).shapes[0].vocab_size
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
        return ModelSize(shapes, sum(map(count_parameters, halves or [folder])))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise Unknown(f"the files in {folder} don't tell the model's shape") from None


def _shape(config: dict[str, Any]) -> Shape:
    layers, width, inner = (
        next((config[name] for name in names if config.get(name)), None)
        for names in _CONFIG_NAMES.values()
    )
    if not (layers and width):
        raise KeyError("layers")
    gated = architecture_of(config.get("model_type")).gated or bool(config.get("is_gated_act"))
    return Shape(int(layers), int(width), int(inner or 4 * width), int(config["vocab_size"]), gated)
