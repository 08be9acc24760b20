"""The log-probability of each target token, from a causal, a masked or an encoder-decoder LM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from makelm.benchmarks.likelihood.batches import (
    Trees,
    masked_batch,
    row_batch,
    seq2seq_batch,
    tree_batch,
)
from makelm.benchmarks.likelihood.passes import (
    Ids,
    Pass,
    Request,
    causal_passes,
    encode,
    masked_passes,
    seq2seq_passes,
)
from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.errors import UserError
from makelm.models.fast_paths import CausalPath, EncoderPath, fast_path, has_own_code
from makelm.models.folders import load_config, load_model
from makelm.models.probes import logits_of, refuse_looking_ahead
from makelm.models.text_models import TextModel, embed, load_text_model, model_input
from makelm.planning.model_checks import (
    TRAINED_LENGTH,
    is_causal_lm,
    read_config,
    saved_as,
    usable_positions,
)
from makelm.spelling import quoted
from makelm.training.objective import Batch, LossModule, Tensors

# The harness's, for a model whose config names no length.
_DEFAULT_LENGTH = 2048
_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}


class Scorer(LossModule):
    needs_equal_lengths = False

    def __init__(self, loaded: TextModel, max_length: int | None) -> None:
        super().__init__(loaded.model)
        self.tokenizer, self.codec, config = loaded.tokenizer, loaded.codec, loaded.model.config
        self.virtual = self.codec.with_virtual([])
        usual = getattr(config, TRAINED_LENGTH, None) or usable_positions(config.to_dict())
        self.limit: int = max_length or usual or _DEFAULT_LENGTH
        if loaded.positions:
            self.limit = min(self.limit, loaded.positions - len(self.virtual))

    def requests(self, pairs: Sequence[tuple[str, str]]) -> list[Request]:
        raise NotImplementedError

    def passes(self, requests: Sequence[Request]) -> list[Pass]:
        raise NotImplementedError

    def is_truncated(self, request: Request) -> bool:
        raise NotImplementedError

    def collate(self, passes: Sequence[Pass]) -> Batch:
        raise NotImplementedError

    def _own_logits(self, batch: Tensors, **inputs: Any) -> Tensors:
        """By the model's own forward pass. Only a stock model's is known to let its output layer
        be given fewer positions."""
        head = None if has_own_code(self.model) else self.model.get_output_embeddings()
        with _only_at(head, batch["slots"]) as was_narrowed:
            logits = logits_of(self.model, **inputs).flatten(0, 1)
        return _log_probabilities(logits if was_narrowed else logits[batch["slots"]], batch)

    def _through_head(self, states: Tensor, batch: Tensors) -> Tensors:
        """A chunk at a time, so that all the logits never exist together."""
        head, rows, labels = self.model.get_output_embeddings(), batch["rows"], batch["labels"]
        size = max(1, _LOGITS_AT_ONCE[states.device.type] // len(head.weight))
        scores, greedy = torch.zeros_like(rows, dtype=torch.float32), torch.zeros_like(rows) > 0
        for start in range(0, len(states), size):
            logits = head(states[start : start + size])
            own = (rows - start).clamp(0, len(logits) - 1)
            found = _log_probabilities(logits, {"rows": own, "labels": labels})
            scores = torch.where(own == rows - start, found["log_probability"], scores)
            greedy = torch.where(own == rows - start, found["is_greedy"], greedy)
        return {"log_probability": scores, "is_greedy": greedy}


class CausalScorer(Scorer):
    def __init__(self, loaded: TextModel, max_length: int | None) -> None:
        super().__init__(loaded, max_length)
        self.path = fast_path(self.model, CausalPath)
        if not self.path:
            refuse_looking_ahead(self.model)

    def requests(self, pairs: Sequence[tuple[str, str]]) -> list[Request]:
        tokenizer, start = self.tokenizer, self.codec.start
        firsts = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.sep_token_id]
        if hasattr(self.model.config, TRAINED_LENGTH):
            # Our own pretraining shows no start token: a text follows the end of the last one.
            start, firsts = [], firsts[::-1]
        first = next(([one] for one in firsts if one is not None), None)
        return [
            Request(start + context or first or [self.codec.end_id], continuation)
            for context, continuation in encode(tokenizer, pairs)
        ]

    def passes(self, requests: Sequence[Request]) -> list[Pass]:
        return causal_passes(requests, self.limit, self.virtual, as_trees=bool(self.path))

    def is_truncated(self, request: Request) -> bool:
        return len(request.context) + len(request.continuation) > self.limit + 1

    def collate(self, passes: Sequence[Pass]) -> Batch:
        return tree_batch(passes) if self.path else row_batch(passes)

    def forward(self, batch: Tensors) -> Tensors:
        if not self.path:
            return self._own_logits(batch, **model_input(self.model, batch["input_ids"]))
        body, trees = self.model.base_model, Trees.of(batch)
        states = self.path.add_positions(body, embed(self.model, batch["input_ids"]), trees)
        for block in self.path.blocks(body):
            states = self.path.run_block(body, block, states, trees)
        return self._through_head(self.path.final_norm(body)(states[0, batch["slots"]]), batch)


class MaskedScorer(Scorer):
    """Pseudo-log-likelihood (Salazar et al., 2020): each token is masked in turn."""

    needs_equal_lengths = True

    def __init__(self, loaded: TextModel, max_length: int | None) -> None:
        super().__init__(loaded, max_length)
        self.path = fast_path(self.model, EncoderPath)
        if self.tokenizer.mask_token_id is None:
            raise UserError("the tokenizer has no mask token. Name one in its settings file.")
        self.before, self.after = _markers(self.tokenizer)

    def requests(self, pairs: Sequence[tuple[str, str]]) -> list[Request]:
        return encode(self.tokenizer, pairs)

    def passes(self, requests: Sequence[Request]) -> list[Pass]:
        return masked_passes(requests, self.limit, self.before, self.after)

    def is_truncated(self, request: Request) -> bool:
        return sum(map(len, (self.before, *request, self.after))) > self.limit

    def collate(self, passes: Sequence[Pass]) -> Batch:
        return masked_batch(passes, self.tokenizer.mask_token_id)

    def forward(self, batch: Tensors) -> Tensors:
        ids = batch["input_ids"]
        if not self.path:
            return self._own_logits(batch, input_ids=ids)
        states = self.path.masked_states(self.model, ids, batch["positions"], batch["rows"])
        return self._through_head(states, batch)


class Seq2SeqScorer(Scorer):
    def __init__(self, loaded: TextModel, max_length: int | None) -> None:
        super().__init__(loaded, max_length)
        self._positions = loaded.positions

    def requests(self, pairs: Sequence[tuple[str, str]]) -> list[Request]:
        before, after = _markers(self.tokenizer)
        requests = []
        for (context, ids), (_, text) in zip(
            encode(self.tokenizer, pairs, apart=True), pairs, strict=True
        ):
            if self._positions and len(ids) > self._positions:
                raise UserError(
                    f"the decoder takes {self._positions} tokens, and the choice "
                    f"{quoted(text, 40)} has {len(ids)}. Remove that row."
                )
            requests.append(Request(before + context + after or [self.codec.end_id], ids))
        return requests

    def passes(self, requests: Sequence[Request]) -> list[Pass]:
        assert self.codec.decoder_start_id is not None
        return seq2seq_passes(requests, self.limit, self.virtual, self.codec.decoder_start_id)

    def is_truncated(self, request: Request) -> bool:
        return len(request.context) > self.limit

    def collate(self, passes: Sequence[Pass]) -> Batch:
        return seq2seq_batch(passes)

    def forward(self, batch: Tensors) -> Tensors:
        ids, mask, owners = batch["input_ids"], batch["mask"], batch["owners"]
        source: dict[str, Any]
        if has_own_code(self.model):
            source = model_input(self.model, ids[owners])
        else:
            encoded = self.model.get_encoder()(**model_input(self.model, ids), attention_mask=mask)
            source = {"encoder_outputs": BaseModelOutput(encoded.last_hidden_state[owners])}
        decoding = {"attention_mask": mask[owners], "decoder_input_ids": batch["decoded"]}
        return self._own_logits(batch, **source, **decoding)


def load_scorer(folder: Path, base: Path | None, max_length: int | None) -> Scorer:
    config = load_config(folder)
    if config.is_encoder_decoder:
        return Seq2SeqScorer(load_text_model(folder, base), max_length)
    names = saved_as(read_config(folder))
    # Google's BERTs name no class.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_causal_lm(folder) or not (is_encoder or any("MaskedLM" in name for name in names)):
        return CausalScorer(load_text_model(folder, base), max_length)
    model, new = load_model(transformers.AutoModelForMaskedLM, folder, config, base)
    if new:
        raise UserError(f"{folder} has no trained {min(new)}. Score a model that predicts tokens.")
    return MaskedScorer(TextModel(model, load_hf_tokenizer(folder), {}), max_length)


def _markers(tokenizer: Any) -> tuple[Ids, Ids]:
    """The special tokens before and after a text."""
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = next(at for at in range(len(marked)) if marked[at : at + len(bare)] == bare)
    return marked[:start], marked[start + len(bare) :]


def _log_probabilities(logits: Tensor, batch: Tensors) -> Tensors:
    rows, labels = batch["rows"], batch["labels"]
    # The harness's kernel. `logsumexp` rounds otherwise, by 1e-5 nats a token in one direction.
    found = logits.log_softmax(1, torch.float32)[rows, labels]
    return {"log_probability": found, "is_greedy": logits.argmax(1)[rows] == labels}


@contextmanager
def _only_at(head: Any, slots: Tensor) -> Iterator[list[bool]]:
    """Gives `head` only the slots' states. The list that it yields says whether that happened."""
    happened: list[bool] = []

    def narrow(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        happened.append(True)
        return (inputs[0].flatten(0, 1)[slots][None],)

    if head is None:
        yield happened
        return
    with head.register_forward_pre_hook(narrow):
        yield happened
