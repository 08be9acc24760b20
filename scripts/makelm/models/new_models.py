"""Builds a model from a study's settings, and tries one before hours are spent on it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from makelm.config.architecture import Architecture
from makelm.data.tokenizers.loading import TokenizerFiles
from makelm.errors import UserError
from makelm.models.configs import describe, new_config, scale_residual_weights
from makelm.models.folders import HfModel, load_config, load_model, save_weights
from makelm.models.modeling_plugin import stock_ancestor
from makelm.models.own_classes import plugin_class
from makelm.models.probes import (
    LARGEST_REAL_TRIAL,
    count_flops,
    logits_of,
    search_for_looking_ahead,
)
from makelm.planning.flops import Flops
from makelm.planning.model_checks import position_offset
from makelm.planning.model_code import trusting
from makelm.planning.pretraining import DEFAULT_POSITIONS, Pretraining
from makelm.plugins import blaming, modules_beside
from makelm.registry import plugin_reference

_TRIAL_VOCABULARY = 512
_TRIAL_LAYERS = 2


def starting_model(
    settings: Pretraining, paths: Mapping[str, Path], tokenizer: TokenizerFiles, *, causal: bool
) -> HfModel:
    """The checkpoint among a step's inputs, or a new model."""
    model, file = settings.model, paths.get("architecture")
    if folder := paths.get("model"):
        config = load_config(folder, dropout=model.dropout, fields=model.config)
        return load_model(_auto_class(causal), folder, config)[0]
    # The launcher may have had no transformers to try it with. That saves only on rank 0.
    if file and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        check_plugin(settings.model_dump(), file, causal, classifies=False)
    return new_model(model, tokenizer, settings.positions, causal, file)


def new_model(
    model: Architecture, tokenizer: TokenizerFiles, positions: int, causal: bool, file: Path | None
) -> HfModel:
    """`file` is the plug-in's. A class derived from a stock one starts as that type does."""
    model_type, own = model.type, None
    if getattr(model, "layer_norm", None) == "pre" and not causal:
        model_type = "megatron-bert"
    if file and (reference := plugin_reference(model_type)):
        own = plugin_class(file, reference[1], _auto_class(causal))
        model_type = stock.config_class.model_type if (stock := stock_ancestor(own)) else ""
        positions += position_offset(model_type)
    config = new_config(
        model, model_type, tokenizer, positions, vocab_multiple=getattr(model, "vocab_multiple", 8),
        config_class=own and own.config_class,
    )  # fmt: skip
    if causal and getattr(config, "pad_token_id", None) == tokenizer.end_of_document_id:
        # The padding token's embedding starts at zero and never learns.
        config.pad_token_id = None
    if causal and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if own:
        config.auto_map = own.own_auto_map
    built = own._from_config(config) if own else _auto_class(causal).from_config(config)
    scale_residual_weights(built, model_type)
    return built


def check_stock_type(model: dict[str, Any], causal: bool) -> None:
    """Many types have further sizes, whose defaults fit only their usual width."""
    try:
        usual = getattr(transformers.AutoConfig.for_model(model["type"]), "vocab_size", None)
        arguments = ({"model": model}, None, causal, usual or 2**15)
        weightless = _trial_model(*arguments, "meta")
        try:
            _trial_logits(weightless, causal)
        except Exception:
            # It may only have needed real values.
            if weightless.num_parameters() <= LARGEST_REAL_TRIAL:
                _trial_logits(_trial_model(*arguments, "cpu"), causal)
    except UserError:
        raise
    except ImportError:
        return  # The job's environment may have what this one lacks.
    except Exception as error:
        raise UserError(
            f"transformers can't run a '{model['type']}' of this shape ({describe(error)}). Set "
            "the type's own further sizes under 'model.config', or use another type."
        ) from None


def check_plugin(settings: dict[str, Any], file: Path, causal: bool, classifies: bool) -> None:
    """Train it a little, save it and load it again. A large one is tried with fewer layers."""
    model, length = settings["model"], min(settings["sequence_length"], DEFAULT_POSITIONS)
    if 12 * model["layers"] * model["hidden_size"] ** 2 > LARGEST_REAL_TRIAL:
        settings = settings | {"model": model | {"layers": _TRIAL_LAYERS}}
    try:
        with blaming([file, *modules_beside(file)]), torch.random.fork_rng(devices=[]):
            built = _trial_model(settings, file, causal, _TRIAL_VOCABULARY, "cpu")
            _check_training(built, causal, length)
            with tempfile.TemporaryDirectory() as folder, trusting([Path(folder)]):
                _check_saving(built, causal, Path(folder), length, classifies)
    except UserError:
        raise
    except Exception as error:
        hint = 'See "A model" in docs/own-code.md for what the class needs.'
        raise UserError(f"{model['type']} doesn't work ({describe(error)}). {hint}") from None


def count_plugin(
    settings: dict[str, Any], file: Path, causal: bool, vocab_size: int
) -> tuple[int, Flops | None]:
    """Its parameters, and the FLOPs of a token."""
    weightless = _trial_model(settings, file, causal, vocab_size, "meta")
    return weightless.num_parameters(), count_flops(weightless, settings["sequence_length"])


def _check_training(model: HfModel, causal: bool, length: int) -> None:
    ids = torch.arange(length)[None] % 8
    logits = logits_of(model, input_ids=ids) if causal else model(input_ids=ids).logits
    if logits.shape != (expected := (*ids.shape, model.config.vocab_size)):
        raise ValueError(f"its logits have the shape {tuple(logits.shape)}, not {expected}")
    logits.logsumexp(-1).mean().backward()
    if causal:
        search_for_looking_ahead(model, length)


def _check_saving(
    model: HfModel, causal: bool, folder: Path, length: int, classifies: bool
) -> None:
    # Changed weights, so that one which loading initialises anew shows.
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    before = _trial_logits(model, causal, length)
    save_weights(model, model.state_dict(), folder)
    after = _trial_logits(load_model(_auto_class(causal), folder)[0], causal, length)
    if not torch.allclose(before, after, atol=1e-4, equal_nan=True):
        raise UserError(
            f"{type(model).__name__} gives other logits once it is saved and loaded. Keep each "
            "tensor in a parameter or a persistent buffer, and each setting in the config."
        )
    if classifies:
        classifier = load_model(transformers.AutoModelForSequenceClassification, folder)[0]
        ids = torch.tensor([[4, 5, 6, 0, 0]])
        padded, alone = (
            classifier(input_ids=row, attention_mask=row.clamp(max=1)).logits
            for row in (ids, ids[:, :3])
        )
        if not torch.allclose(padded, alone, atol=1e-5):
            raise ValueError("padding changes its output, in spite of 'attention_mask'")


def _auto_class(causal: bool) -> Any:
    return AutoModelForCausalLM if causal else AutoModelForMaskedLM


def _trial_model(
    settings: dict[str, Any], file: Path | None, causal: bool, vocab_size: int, device: str
) -> HfModel:
    """Planning has no tokenizer yet."""
    model = settings["model"]
    given = (model["config"] or {}).get("vocab_size")
    tokenizer = SimpleNamespace(
        vocab_size=given if isinstance(given, int) else vocab_size,
        pad_id=0, cls_id=1, sep_id=2, mask_id=3, bos_id=1, eos_id=2, end_of_document_id=2,
    )  # fmt: skip
    longest = max(DEFAULT_POSITIONS, settings.get("sequence_length", 0))
    positions = (file and model["max_positions"]) or longest
    shape = cast(Architecture, SimpleNamespace(**model))
    with torch.device(device), torch.random.fork_rng(devices=[]):
        return new_model(shape, cast(TokenizerFiles, tokenizer), positions, causal, file)


@torch.no_grad()
def _trial_logits(model: HfModel, causal: bool, length: int = 64) -> torch.Tensor:
    ids = torch.arange(4, 4 + length, device=model.device)[None] % 8
    model.eval()
    return logits_of(model, input_ids=ids) if causal else model(input_ids=ids).logits
