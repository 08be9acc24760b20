"""Tokens, operations and bytes of one step. Each step type names the function that counts them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from makelm.cost.models import Models, tokenizer_bytes
from makelm.cost.nodes import Node, Nodes, Unknown
from makelm.cost.texts import BYTES_PER_TOKEN, Text, Texts
from makelm.planning.flops import Flops, decoder_flops
from makelm.plugins import load_function

T = TypeVar("T")
_SIGNATURE_BYTES = 14 * 16  # A hash and a document's number for each band of MinHash.
_INDEX_BYTES_PER_DOCUMENT = 20
BYTES_PER_SCORED_EXAMPLE = 55
# Of a row's tokens, those at which the output layer runs.
_SCORED_SHARE = 0.1


@dataclass(frozen=True)
class Work:
    disk_bytes: float = 0.0
    tokens: float = 0.0
    """Those trained on."""
    flops_per_token: float = 0.0
    """Forward and backward."""
    scoring_flops: float = 0.0
    """Of the forward passes that the step's clock includes."""
    updates: float = 0.0
    parameters: int = 0
    """Those that are trained."""

    @property
    def flops(self) -> float:
        return self.tokens * self.flops_per_token + self.scoring_flops


@dataclass(frozen=True)
class Pace:
    """How a training step's budget turns into tokens."""

    tokens_per_update: float
    tokens_per_epoch: Callable[[], float]
    """Asked only of a budget in epochs: a corpus may be of unknown size."""

    @classmethod
    def of(cls, node: Node, count: float, length: float) -> "Pace":
        """For so many examples of this mean length."""
        count = max(1, count)
        updates = math.ceil(count / node.settings["batch_size"])
        return cls(count * length / updates, lambda: count * length)


class WorkCounter:
    def __init__(self, nodes: Nodes, assumptions: dict[str, None]) -> None:
        self.nodes, self.assumptions = nodes, assumptions
        self.models, self.texts = Models(nodes, assumptions), Texts(nodes, assumptions)
        self._known: dict[Any, Any] = {}

    def count(self, node: Node) -> Work:
        if not node.type.work:
            raise Unknown("no step like it has run here")
        work: Work = load_function(node.type.work)(self, node)
        return work

    def once(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(self, *arguments)`, for what many steps share."""
        if (request := (function, arguments)) not in self._known:
            self._known[request] = function(self, *arguments)
        return cast(T, self._known[request])

    def training(
        self, node: Node, guess_pace: Callable[[Node], Pace], passes: Callable[[int], list[Flops]]
    ) -> Work:
        """`passes` gives the model's forward passes, for rows of some length."""
        settings, model = node.settings, self.models.of(node)
        measured = node if node.manifest else node.twin
        pace = _measured_pace(measured) if measured else guess_pace(node)
        row = max(1, round(pace.tokens_per_update / settings["batch_size"]))
        forward = sum(each.layers + each.head for each in passes(row))
        if node.manifest:
            tokens = node.result["tokens"]
        elif settings.get("flops"):
            tokens = settings["flops"] / (3 * forward)
        elif settings.get("tokens_per_parameter"):
            tokens = settings["tokens_per_parameter"] * model.parameters
        elif settings.get("epochs"):
            tokens = settings["epochs"] * pace.tokens_per_epoch()
        else:
            tokens = settings.get("tokens") or (settings.get("steps") or 0) * pace.tokens_per_update
        updates = tokens / pace.tokens_per_update
        copies = 1 + len(settings.get("snapshots") or ())
        # Frozen weights need no gradient of their own, which saves one of three passes.
        times = 3 if settings.get("method", "all_weights") == "all_weights" else 2
        return Work(
            copies * model.saved_bytes(settings), tokens, times * forward,
            forward * self._held_out_tokens(node, updates, pace), updates, model.trained(settings),
        )  # fmt: skip

    def pace_of_rows(self, node: Node) -> Pace:
        """For pretraining on full rows of a token stream."""
        settings, split = node.settings, node.settings.get("split") or [1]
        tokens, share = settings["batch_size"] * settings["sequence_length"], split[0] / sum(split)
        return Pace(tokens, lambda: share * self.corpora(node, "train").tokens)

    def corpora(self, node: Node, split: str) -> Text:
        roles = [role for role in node.inputs if role.startswith("corpus")]
        texts = [self.texts.corpus(node.inputs[role], split) for role in roles]
        return Text(sum(text.count for text in texts), sum(text.tokens for text in texts))

    def _held_out_tokens(self, node: Node, updates: float, pace: Pace) -> float:
        """Scored between the first update and the last."""
        settings = node.settings
        if node.stage != "pretrain" or not updates:
            return 0.0
        interval = settings["eval_interval"] or min(1000, math.ceil(updates / 4))
        examples = node.result["scores"][0]["examples"] if node.manifest else None
        length = pace.tokens_per_update / settings["batch_size"]
        tokens = (examples or settings["max_eval_examples"]) * length
        if not examples:
            try:
                held_out = self.corpora(node, "validation").tokens
                if split := settings.get("split"):
                    held_out = self.corpora(node, "train").tokens * split[1] / sum(split)
                tokens = min(tokens, held_out or tokens)
            except Unknown:
                pass  # A corpus that is yet to be downloaded is most likely large enough.
        return float((math.ceil(round(updates) / interval) - 1) * tokens)


def count_tokenizer(_: WorkCounter, node: Node) -> Work:
    return Work(tokenizer_bytes(node.settings["tokenizer"]["vocab_size"]))


def count_cleaned(counter: WorkCounter, node: Node) -> Work:
    return Work(BYTES_PER_TOKEN * counter.texts.unread(node, "corpus").tokens)


def count_signatures(counter: WorkCounter, node: Node) -> Work:
    return Work(_SIGNATURE_BYTES * counter.texts.unread(node, "corpus").count)


def count_shards(counter: WorkCounter, node: Node) -> Work:
    text = counter.texts.unread(node, "corpus")
    sizes = [counter.models.vocabulary(node.inputs[r]) for r in node.inputs if "tokenizer" in r]
    ids = sum(2 if size < 65_500 else 4 for size in sizes) * text.tokens
    return Work(ids + len(sizes) * _INDEX_BYTES_PER_DOCUMENT * text.count)


def _measured_pace(twin: Node) -> Pace:
    result = twin.result

    def tokens_per_epoch() -> float:
        batches = math.ceil(result.get("train_examples", 0) / twin.settings["batch_size"])
        budget = None if result.get("stopped_early") else twin.settings.get("epochs")
        epochs = result.get("epochs") or budget or (batches and result["steps"] / batches)
        if not epochs:
            raise Unknown("the length of an epoch isn't known yet")
        return float(result["tokens"] / epochs)

    return Pace(result["tokens"] / result["steps"], tokens_per_epoch)


@dataclass(frozen=True)
class Prompts:
    count: float
    prompt_tokens: float
    answer_tokens: float

    @property
    def length(self) -> float:
        return self.prompt_tokens + self.answer_tokens


def count_tuning_on(counter: WorkCounter, node: Node, measure: Callable[[], Prompts]) -> Work:
    def pace(node: Node) -> Pace:
        prompts = measure()
        return Pace.of(node, prompts.count, prompts.length)

    def passes(row: int) -> list[Flops]:
        whole = decoder_flops(counter.models.of(node).shapes[0], row)
        return [replace(whole, head=_SCORED_SHARE * whole.head)]

    return counter.training(node, pace, passes)


def count_answering(counter: WorkCounter, node: Node, prompts: Prompts) -> Work:
    """Answers are taken to be as long as the references."""
    each = decoder_flops(counter.models.of(node).shapes[0], round(prompts.length))
    flops = prompts.length * each.layers + prompts.answer_tokens * each.head
    size = BYTES_PER_SCORED_EXAMPLE + BYTES_PER_TOKEN * prompts.answer_tokens
    return Work(prompts.count * size, scoring_flops=prompts.count * flops)
