"""Tries a user's benchmark or objective on a tiny random model, before hours are spent."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from makelm.errors import UserError
from makelm.own_code.steps import (
    auto_class,
    open_benchmark,
    open_objective,
    score_rows,
    summed_loss,
)
from makelm.planning.steps import Local, Step
from makelm.plugins import blaming

_ROWS = 2
_SPECIAL = ("pad", "unk", "cls", "sep", "mask", "bos", "eos")
_HINT = "This was a try on a tiny random model. If it needs the real one, set dry_run = False."


def try_own_code(step: Step) -> None:
    local = {role: one for role, one in step.inputs.items() if isinstance(one, Local)}
    paths = {role: Path(one.root) for role, one in local.items()}
    files = [Path(one.root, name) for one in local.values() for name in one.files]
    try:
        with blaming(files), torch.random.fork_rng(devices=[]):
            (_try_objective if "objective" in paths else _try_benchmark)(step, paths)
    except UserError as error:
        raise UserError(f"{error}\n{_HINT}" if error.__cause__ else str(error)) from None


def _try_benchmark(step: Step, paths: dict[str, Path]) -> None:
    benchmark, rows = open_benchmark(step.settings, paths["benchmark"], paths["rows"])
    model_class = auto_class(benchmark)
    if benchmark.dry_run:
        with torch.no_grad():
            first = dict(list(rows.items())[:_ROWS])
            score_rows(benchmark, _tiny(model_class).eval(), _byte_tokenizer(), first)


def _try_objective(step: Step, paths: dict[str, Path]) -> None:
    own = open_objective(step.settings, paths["objective"])
    if not own.dry_run:
        return
    is_causal = step.kind.produces == "causal LM"
    model = _tiny(
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    )
    input_ids, targets = torch.randint(
        len(_SPECIAL), 256, (2, _ROWS, step.settings["sequence_length"])
    )
    if not summed_loss(own, model, input_ids, targets)["loss"].requires_grad:
        raise UserError(f"{paths['objective']}: {type(own).__name__}'s loss has no gradient.")


def _tiny(model_class: Any) -> Any:
    name = model_class.__name__
    model_type = "gpt2" if "Causal" in name else "t5" if "Seq2Seq" in name else "bert"
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=512, hidden_size=8, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=8, max_position_embeddings=2**16, pad_token_id=0, bos_token_id=5,
        eos_token_id=6, decoder_start_token_id=0,
    )  # fmt: skip
    return model_class.from_config(config)


def _byte_tokenizer() -> Any:
    special = {f"{role}_token": f"<{role}>" for role in _SPECIAL}
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([], special_tokens=list(special.values()), show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), **special
    )
