"""Generates answers in batches of similar length.

Models with a fast path or code of their own are decoded by a loop from which finished rows leave.
Other architectures, and stock models that sample, go through transformers' `generate`.
"""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from makelm.data.instructions.chat_templates import turn_end_ids
from makelm.errors import UserError
from makelm.files import read_json, write_json
from makelm.models.fast_paths import CausalPath, Seq2SeqPath, fast_path, has_own_code
from makelm.models.folders import HfModel
from makelm.models.head_loss import fp32_heads
from makelm.models.matmuls import fast_matmuls
from makelm.models.out_of_memory import unless_out_of_memory
from makelm.models.probes import logits_of
from makelm.models.text_models import TextModel, model_input
from makelm.overrides import overridden


class CausalDecoder:
    """One batch. `step` takes each row's last token and returns the logits of its next one."""

    def __init__(self, model: HfModel, prompts: Sequence[list[int]], _steps: int) -> None:
        self._model, self._cache = model, None
        self._prompts, self._mask = padded(prompts, "left", model.device)

    def step(self, tokens: Tensor) -> Tensor:
        """The first call reads the prompts, and has no use for `tokens`."""
        ids, mask = self._prompts, self._mask
        if self._cache is not None:
            ids = tokens[:, None]
            self._mask = torch.cat([self._mask, torch.ones_like(ids)], 1)
            # Given the plain mask, transformers would wait for the GPU to see if it has a zero.
            mask = torch.where(self._mask[:, None, None] > 0, 0.0, -torch.inf)
        places = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(
            **model_input(self._model, ids), attention_mask=mask, position_ids=places,
            cache=self._cache, use_cache=True, logits_to_keep=1,
        )  # fmt: skip
        self._cache = output.cache
        logits: Tensor = output.logits[:, -1]
        return logits

    def keep(self, rows: list[int]) -> None:
        cache: Any = self._cache
        index = torch.tensor(rows).to(self._mask.device, non_blocking=True)
        cache.batch_select_indices(index)
        self._mask = self._mask[index]


class UncachedDecoder:
    """Reads each whole row for every token. A model's own code may ignore a cache, a mask or
    positions, and would then answer wrongly without failing. Padding at the end needs none."""

    def __init__(self, model: HfModel, prompts: Sequence[list[int]], _steps: int) -> None:
        self._model, self._rows, self._has_begun = model, [list(row) for row in prompts], False

    def step(self, tokens: Tensor) -> Tensor:
        for row, token in zip(self._rows, tokens.tolist(), strict=True) if self._has_begun else ():
            row.append(token)
        self._has_begun = True
        ids, mask = padded(self._rows, "right", self._model.device)
        logits = logits_of(self._model, **model_input(self._model, ids))
        return logits[torch.arange(len(ids), device=ids.device), mask.sum(1) - 1]

    def keep(self, rows: list[int]) -> None:
        self._rows = [self._rows[row] for row in rows]


def padded(prompts: Sequence[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids, mask = (
        pad_sequence(parts, batch_first=True, padding_side=side).to(device)
        for parts in (rows, [torch.ones_like(row) for row in rows])
    )
    return ids, mask


log = logging.getLogger(__name__)

Ids = list[int]

_TOKENS_PER_BATCH = 16384
# A causal LM reads its prompts padded, and on a CPU that costs more than a wide batch saves.
_CAUSAL_TOKENS_ON_CPU = 4096
_SHARE_OF_FREE_MEMORY = 0.6
# Reading tokens back makes the host wait for a GPU.
_TOKENS_BETWEEN_READS = 8
_NOT_FINITE = -1


def generate_answers(
    text_model: TextModel,
    prompts: Sequence[Ids],
    max_new_tokens: int,
    *,
    max_rows: int | None = None,
    gpu_bytes: int | None = None,
    stop: Sequence[str] = (),
    sampling: dict[str, Any] | None = None,
) -> list[str]:
    """An answer for each prompt, in order: greedy, unless `sampling` has settings of `generate`.

    With `gpu_bytes`, batches are as large as that much memory allows.
    """
    model, codec = text_model.model.eval(), text_model.codec
    prompts = [codec.with_virtual(prompt) for prompt in prompts]
    ends, answers = end_ids(text_model), [""] * len(prompts)
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))

    def generate(batch: list[Ids]) -> list[Ids]:
        decoder = decoder_class(model)
        if not decoder or (sampling and decoder is not UncachedDecoder):
            return plain_generate(text_model, batch, max_new_tokens, ends, sampling)
        return _decode(text_model, batch, max_new_tokens, ends, sampling)

    halvings = 0
    with torch.no_grad(), fast_matmuls(model.device.type == "cpu"), fp32_heads(model):
        while order:
            size = _rows_per_batch(model, len(prompts[order[0]]) + max_new_tokens, gpu_bytes)
            rows = order[: max(1, min(size, max_rows or size, len(prompts)) >> halvings)]
            outputs = unless_out_of_memory(partial(generate, [prompts[row] for row in rows]))
            if outputs is None:
                _report_out_of_memory(len(rows))
                halvings += 1
                continue
            for row, ids in zip(rows, outputs, strict=True):
                answers[row] = codec.answer_text(prompts[row], ids)
            order = order[len(rows) :]
    return [_cut(answer, stop) for answer in answers]


def decoder_class(model: HfModel) -> Any:
    """None for a model that is left to transformers' `generate`."""
    if has_own_code(model) and not model.config.is_encoder_decoder:
        return UncachedDecoder
    if path := fast_path(model, Seq2SeqPath):
        return path.decoder
    return CausalDecoder if fast_path(model, CausalPath) else None


def end_ids(text_model: TextModel) -> list[int]:
    settings = getattr(text_model.model, "generation_config", None)
    listed = _as_list(getattr(settings, "eos_token_id", None))
    # A base model's end token is often not the one that its chat template teaches it to end on.
    codec = text_model.codec
    return list(dict.fromkeys([codec.end_id, *listed, *turn_end_ids(codec)]))


def save_end_ids(text_model: TextModel, folder: Path) -> None:
    """Have plain `generate` stop where the model in `folder` has learnt to end its turn."""
    path, learnt = folder / "generation_config.json", turn_end_ids(text_model.codec)
    if path.is_file():
        saved = read_json(path)
        listed = _as_list(saved.get("eos_token_id"))
        if not set(learnt or [text_model.codec.end_id]) <= set(listed):
            # transformers would make the file anew from config.json, if it says that it was.
            saved.pop("_from_model_config", None)
            write_json(path, saved | {"eos_token_id": end_ids(text_model)})


def _as_list(ids: Ids | int | None) -> Ids:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def plain_generate(
    text_model: TextModel,
    prompts: Sequence[Ids],
    steps: int,
    ends: list[int],
    sampling: dict[str, Any] | None = None,
) -> list[Ids]:
    model, codec = text_model.model, text_model.codec
    ids, mask = padded(prompts, "right" if codec.has_encoder else "left", model.device)
    settings = GenerationConfig(
        max_new_tokens=steps, do_sample=bool(sampling), eos_token_id=ends, pad_token_id=ends[0],
        decoder_start_token_id=codec.decoder_start_id, bos_token_id=codec.tokenizer.bos_token_id,
        forced_bos_token_id=model.generation_config.forced_bos_token_id, **(sampling or {}),
    )  # fmt: skip
    inputs = model_input(model, ids)
    # A checkpoint's own beams and penalties would fill in whatever is unset here.
    with overridden(model, "generation_config", settings):
        outputs = model.generate(**inputs, attention_mask=mask, generation_config=settings)
    given = 1 if codec.has_encoder else ids.shape[1] if "input_ids" in inputs else 0
    return [
        row[: next((place for place, token in enumerate(row) if token in ends), None)]
        for row in outputs[:, given:].tolist()
    ]


def _decode(
    text_model: TextModel,
    prompts: list[Ids],
    steps: int,
    ends: list[int],
    sampling: dict[str, Any] | None,
) -> list[Ids]:
    model, start = text_model.model, text_model.codec.decoder_start_id
    decoder = decoder_class(model)(model, prompts, steps)
    outputs: list[Ids] = [[] for _ in prompts]
    active, tokens = outputs, torch.full((len(prompts),), start or 0, device=model.device)
    stride = 1 if model.device.type == "cpu" else _TOKENS_BETWEEN_READS
    for done in range(0, steps, stride):
        chosen = []
        for _ in range(min(stride, steps - done)):
            logits = decoder.step(tokens)
            best, tokens = (_sampled(logits, **sampling) if sampling else logits).max(-1)
            chosen.append(torch.where(best.isfinite(), tokens, _NOT_FINITE))
        new = torch.stack(chosen, 1).tolist()
        going = [_extend(answer, ids, ends) for answer, ids in zip(active, new, strict=True)]
        if not (count := sum(going)):
            break
        if count < len(active):
            # The last rows fill the gaps, so that most of the cache stays where it is.
            spare = (row for row in range(count, len(going)) if going[row])
            rows = [row if going[row] else next(spare) for row in range(count)]
            decoder.keep(rows)
            active = [active[row] for row in rows]
            tokens = torch.tensor([ids[-1] for ids in active]).to(model.device, non_blocking=True)
    return outputs


def _sampled(logits: Any, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Any:
    """With Gumbel noise, so that the highest one is a sample."""
    logits = logits.float() / temperature
    for warper in (TopKLogitsWarper(top_k or logits.shape[1]), TopPLogitsWarper(top_p)):
        logits = warper(logits, logits)
    return logits - torch.empty_like(logits).exponential_().log()


def _extend(answer: Ids, new: Ids, ends: list[int]) -> bool:
    """Add the tokens before the first end token. Returns whether the answer goes on."""
    for token in new:
        if token == _NOT_FINITE:
            hint = "Use 'precision: bf16' or fp32, and check the model's weights."
            raise UserError(f"the model's outputs are not finite. {hint}")
        if token in ends:
            return False
        answer.append(token)
    return True


def _rows_per_batch(model: HfModel, length: int, gpu_bytes: int | None) -> int:
    """For rows of `length` tokens, answers included."""
    config = model.config
    if gpu_bytes is None or decoder_class(model) in (None, UncachedDecoder):
        is_slow = model.device.type == "cpu" and not config.is_encoder_decoder
        return max(1, (_CAUSAL_TOKENS_ON_CPU if is_slow else _TOKENS_PER_BATCH) // length)
    # In fp32, to be safe: the cache, one layer's activations and mask, and the logits.
    numbers = 2 * config.num_hidden_layers * config.hidden_size + 16 * config.hidden_size + length
    row_bytes = 4 * (length * numbers + 2 * config.vocab_size)
    free = gpu_bytes - sum(weight.nbytes for weight in model.parameters())
    return max(1, int(_SHARE_OF_FREE_MEMORY * free) // row_bytes)


def _report_out_of_memory(rows: int) -> None:
    if rows == 1:
        hint = "Shorten the prompts or the answers, or use a larger GPU."
        raise UserError(f"the GPU is out of memory with one prompt at a time. {hint}")
    log.warning("The GPU ran out of memory with %d prompts at a time; going on with fewer", rows)
    torch.cuda.empty_cache()  # It may have been a library that found no room beside torch's pool.


def _cut(answer: str, stop: Sequence[str]) -> str:
    start = len(answer) - len(answer.lstrip())
    places = [place for text in stop if (place := answer.find(text, start)) >= 0]
    return answer[: min(places, default=None)]
