"""`preset: modern`: a current baseline, as defaults beneath the settings that an entry gives."""

from collections.abc import Mapping
from typing import Any

from makelm.config.architecture import HEAD_WIDTH, SHAPE, SIZES

_TRAINING: dict[str, Any] = {
    "learning_rate": 0.005,
    "weight_decay": 0.0,
    "optimizer": {
        "kind": "muon", "momentum": 0.9, "betas": [0.8, 0.95], "eps": 1e-10,
        "embedding_scale": 10, "vector_scale": 4, "reference_width": 128,
    },
    # A warmup in steps lets budgets share a trunk.
    "schedule": {"kind": "wsd", "warmup_steps": 10, "cooldown_fraction": 0.5},
}  # fmt: skip


def with_preset(given: Any, model: Mapping[str, Any]) -> Any:
    """`model` has the objective's own type and config."""
    if not isinstance(given, dict) or given.get("preset") != "modern":
        return given
    filled = _TRAINING | given
    for group in ("optimizer", "schedule"):
        own, usual = given.get(group, {}), _TRAINING[group]
        own = {"kind": own} if isinstance(own, str) else own
        if isinstance(own, dict) and str(own.get("kind", usual["kind"])).lower() == usual["kind"]:
            replaced = {"warmup_steps"} if "warmup_fraction" in own or given.get("hours") else set()
            filled[group] = {k: v for k, v in usual.items() if k not in replaced} | own
    if isinstance(shape := given.get("model"), dict) and not shape.get("checkpoint"):
        filled["model"] = _model(shape, model)
    elif isinstance(shape, str):
        filled["model"] = _model({"size": shape}, model)
    return filled


def _model(given: dict[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("type", usual["type"]) != usual["type"]:
        return given
    shape = dict(zip(SHAPE, SIZES.get(str(given.get("size")), ()), strict=False)) | given
    if type(layers := shape.get("layers")) is int:
        shape.setdefault("hidden_size", HEAD_WIDTH * layers)
    config = dict(usual["config"])
    if type(width := shape.get("hidden_size")) is int:
        # Three gated matrices with about the weights of the usual two.
        shape.setdefault("intermediate_size", 32 * max(1, round(width * 8 / 3 / 32)))
        if "head_dim" in config and type(heads := shape.get("heads")) is int and heads > 0:
            config["head_dim"] = width // heads
        elif "head_dim" in config:
            config["head_dim"] = width // max(1, width // HEAD_WIDTH)
    own = given.get("config") or {}
    return {**usual, **shape, "config": config | own if isinstance(own, dict) else own}
