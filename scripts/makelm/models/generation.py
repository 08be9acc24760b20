"""Generates answers in batches of similar length.

T5 and GPT-2- or Llama-style models are decoded by a loop from which finished rows leave. Other
architectures, and sampling, go through transformers' `generate`.
"""

from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from makelm.data.instructions.sft_examples import turn_end_ids
from makelm.errors import UserError
from makelm.models import gpt
from makelm.models.folders import HfModel
from makelm.models.products import fast_products
from makelm.models.t5_decoding import T5Decoder
from makelm.models.text_models import TextModel, model_input

Ids = list[int]

_TOKENS_PER_BATCH = 16384
# A causal LM reads its prompts padded, and on a CPU that costs more than a wide batch saves.
_CAUSAL_TOKENS_ON_CPU = 4096


def generate_answers(
    text_model: TextModel,
    prompts: Sequence[Ids],
    max_new_tokens: int,
    *,
    max_rows: int | None = None,
    stop: Sequence[str] = (),
    sampling: dict[str, Any] | None = None,
) -> list[str]:
    """An answer for each prompt, in order: greedy, unless `sampling` has settings of `generate`."""
    model, codec = text_model.model.eval(), text_model.codec
    prompts = [codec.with_virtual(prompt) for prompt in prompts]
    ends, answers = end_ids(text_model), [""] * len(prompts)
    is_slow = model.device.type == "cpu" and not codec.has_encoder
    budget = _CAUSAL_TOKENS_ON_CPU if is_slow else _TOKENS_PER_BATCH
    with torch.no_grad(), fast_products(model.device.type == "cpu"):
        for rows in _batches([len(one) + max_new_tokens for one in prompts], budget, max_rows):
            batch = [prompts[row] for row in rows]
            if sampling or not has_own_loop(model.config):
                outputs = plain_generate(text_model, batch, max_new_tokens, ends, sampling)
            else:
                outputs = _greedy(text_model, batch, max_new_tokens, ends)
            for row, ids in zip(rows, outputs, strict=True):
                answers[row] = codec.answer_text(prompts[row], ids)
    return [_cut(answer, stop) for answer in answers]


def has_own_loop(config: Any) -> bool:
    return config.model_type == "t5" or gpt.has_fast_path(config)


def end_ids(text_model: TextModel) -> list[int]:
    own = text_model.model.generation_config.eos_token_id
    listed = own if isinstance(own, list) else [] if own is None else [own]
    # A base model's end token is often not the one that its chat template teaches it to end on.
    codec = text_model.codec
    return list(dict.fromkeys([codec.end_id, *listed, *turn_end_ids(codec)]))


def plain_generate(
    text_model: TextModel,
    prompts: Sequence[Ids],
    steps: int,
    ends: list[int],
    sampling: dict[str, Any] | None = None,
) -> list[Ids]:
    model, codec = text_model.model, text_model.codec
    ids, mask = _padded(prompts, "right" if codec.has_encoder else "left", model.device)
    settings = GenerationConfig(
        max_new_tokens=steps, do_sample=bool(sampling), eos_token_id=ends, pad_token_id=ends[0],
        decoder_start_token_id=codec.decoder_start_id, bos_token_id=codec.tokenizer.bos_token_id,
        forced_bos_token_id=model.generation_config.forced_bos_token_id, **(sampling or {}),
    )  # fmt: skip
    inputs = model_input(model, ids)
    # A checkpoint's own beams and penalties would fill in whatever is unset here.
    with mock.patch.object(model, "generation_config", settings):
        outputs = model.generate(**inputs, attention_mask=mask, generation_config=settings)
    given = 1 if codec.has_encoder else ids.shape[1] if "input_ids" in inputs else 0
    return [
        row[: next((place for place, token in enumerate(row) if token in ends), None)]
        for row in outputs[:, given:].tolist()
    ]


class _CausalDecoder:
    def __init__(self, model: HfModel, prompts: Sequence[Ids]) -> None:
        self._model, self._cache = model, None
        self._prompts, self._mask = _padded(prompts, "left", model.device)

    def step(self, tokens: Tensor) -> Tensor:
        """The first call reads the prompts, and has no use for `tokens`."""
        ids = self._prompts
        if self._cache is not None:
            ids = tokens[:, None]
            self._mask = torch.cat([self._mask, torch.ones_like(ids)], 1)
        places = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(
            **model_input(self._model, ids), attention_mask=self._mask, position_ids=places,
            cache=self._cache, use_cache=True, logits_to_keep=1,
        )  # fmt: skip
        self._cache = output.cache
        logits: Tensor = output.logits[:, -1]
        return logits

    def keep(self, rows: list[int]) -> None:
        cache: Any = self._cache
        cache.batch_select_indices(torch.tensor(rows, device=self._mask.device))
        self._mask = self._mask[rows]


def _greedy(text_model: TextModel, prompts: list[Ids], steps: int, ends: list[int]) -> list[Ids]:
    model, start = text_model.model, text_model.codec.decoder_start_id
    decoder = _CausalDecoder(model, prompts) if start is None else T5Decoder(model, prompts, steps)
    outputs: list[Ids] = [[] for _ in prompts]
    active, tokens = outputs, torch.full((len(prompts),), start or 0, device=model.device)
    for _ in range(steps):
        best, tokens = decoder.step(tokens).max(-1)
        if not best.isfinite().all():
            cure = "Use 'precision: bf16' or fp32, and check the model's weights."
            raise UserError(f"the model's outputs are not finite. {cure}")
        going = []
        for row, token in enumerate(tokens.tolist()):
            if token not in ends:
                active[row].append(token)
                going.append(row)
        if not going:
            break
        if len(going) < len(active):
            # The last rows fill the gaps, so that most of the cache stays where it is.
            spare = iter(row for row in going if row >= len(going))
            rows = [row if row in going else next(spare) for row in range(len(going))]
            decoder.keep(rows)
            active, tokens = [active[row] for row in rows], tokens[rows]
    return outputs


def _batches(lengths: list[int], budget: int, max_rows: int | None) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while order:
        size = min(max(1, budget // lengths[order[0]]), max_rows or len(order))
        yield order[:size]
        order = order[size:]


def _padded(prompts: Sequence[Ids], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids, mask = (
        pad_sequence(parts, batch_first=True, padding_side=side).to(device)
        for parts in (rows, [torch.ones_like(row) for row in rows])
    )
    return ids, mask


def _cut(answer: str, stop: Sequence[str]) -> str:
    start = len(answer) - len(answer.lstrip())
    places = [place for text in stop if (place := answer.find(text, start)) >= 0]
    return answer[: min(places, default=None)]
