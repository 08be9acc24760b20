"""Tokens, operations and bytes of one step, by its kind."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from makelm.study.flops import decoder_flops, encoder_flops
from makelm.workdir.cost.models import Models, tokenizer_bytes
from makelm.workdir.cost.nodes import Node, Nodes, Unknown
from makelm.workdir.cost.prompts import PromptSets
from makelm.workdir.cost.texts import BYTES_PER_TOKEN, Text, Texts

_TUNED_ON_PROMPTS = ("ni_trial", "sft_trial")
_ANSWER_SHARE = 0.1
_INDEX_BYTES_PER_DOCUMENT = 20
_BYTES_PER_SCORED_EXAMPLE = 55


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


class WorkCounter:
    def __init__(self, nodes: Nodes, assumptions: dict[str, None]) -> None:
        self.models, self._texts = Models(nodes, assumptions), Texts(nodes, assumptions)
        self._prompts = PromptSets(nodes, self._texts)
        self._rules: dict[str, Callable[[Node], Work]] = {
            "tokenizer": self._tokenizer,
            "shards": self._shards,
            "sentence_shards": self._shards,
            "task": self._task,
            "glue_score": self._glue_scoring,
            "glue_test": self._glue_scoring,
            "lm": self._lm_scoring,
            "vae_score": self._vae_scoring,
            "ni_answers": self._answering,
            "sft_answers": self._answering,
            "sft_loss": self._answering,
            "ni_instances": lambda node: Work(self._prompts.instance_bytes(node.key)),
            "ni_score": lambda node: Work(self._prompts.prediction_bytes(node.inputs["test"])),
        }
        self.kinds = self._rules.keys()

    def count(self, node: Node, twin: Node | None = None) -> Work:
        """`twin` is a finished step on the same data with a model of the same size."""
        if node.stage in ("pretrain", "finetune"):
            return self._training(node, node if node.manifest else twin)
        if node.kind in self._rules:
            return self._rules[node.kind](node)
        raise Unknown("no step like it has run here")

    def _training(self, node: Node, twin: Node | None) -> Work:
        settings, model = node.settings, self.models.of(node)
        pace = _measured_pace(twin) if twin else self._pace(node)
        if node.manifest:
            tokens = node.result["tokens"]
        elif settings.get("epochs"):
            tokens = settings["epochs"] * pace.tokens_per_epoch()
        else:
            tokens = settings.get("tokens") or (settings.get("steps") or 0) * pace.tokens_per_update
        forward = self._forward(node, pace.tokens_per_update / settings["batch_size"])
        updates = tokens / pace.tokens_per_update
        copies = 1 + len(settings.get("snapshots") or ())
        # Frozen weights need no gradient of their own, which saves one of three passes.
        passes = 3 if settings.get("method", "all_weights") == "all_weights" else 2
        return Work(
            copies * model.saved_bytes(settings), tokens, passes * forward,
            forward * self._held_out_tokens(node, updates, pace), updates, model.trained(settings),
        )  # fmt: skip

    def _pace(self, node: Node) -> Pace:
        settings, batch_size = node.settings, node.settings["batch_size"]
        if node.kind in ("mlm", "clm"):
            row, split = settings["sequence_length"], settings.get("split") or [1]
            share = split[0] / sum(split)
            return Pace(batch_size * row, lambda: share * self._corpora(node, "train").tokens)
        if node.kind == "vae":
            text = self._corpora(node, "train")
            count, length = text.count, min(text.length + 1, settings["sequence_length"])
        elif node.kind == "glue_trial":
            text = self._texts.task(node.inputs["task"], "train")
            count = min(text.count, settings["max_train_examples"] or text.count)
            count = min(count, 2 * (settings["examples_per_label"] or count))
            count *= settings["train_fraction"] or 1
            length = min(text.length + 2, settings["max_length"])
        elif node.kind in _TUNED_ON_PROMPTS:
            prompts = self._prompts.of(node, "train")
            count, length = prompts.count, prompts.length
        else:
            raise Unknown("no step like it has run here")
        count = max(1, count)
        return Pace(count * length / math.ceil(count / batch_size), lambda: count * length)

    def _forward(self, node: Node, length: float) -> float:
        """FLOPs of one forward pass for each token, in rows of this length."""
        shapes, row = self.models.of(node).shapes, max(1, round(length))
        if node.kind == "mlm":
            passes = [encoder_flops(shapes[0], row, node.settings["mask_probability"])]
        elif node.kind.startswith("glue"):
            passes = [encoder_flops(replace(shapes[0], vocab_size=0), row, 1 / row)]
        elif node.kind in _TUNED_ON_PROMPTS:
            whole = decoder_flops(shapes[0], row)
            passes = [replace(whole, head=_ANSWER_SHARE * whole.head)]
        else:
            passes = [decoder_flops(shapes[-1], row)]
            passes += [encoder_flops(shape, row, 0.0) for shape in shapes[:-1]]
        return sum(each.layers + each.head for each in passes)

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
                held_out = self._corpora(node, "validation").tokens
                if split := settings.get("split"):
                    held_out = self._corpora(node, "train").tokens * split[1] / sum(split)
                tokens = min(tokens, held_out or tokens)
            except Unknown:
                pass  # A corpus that is yet to be downloaded is most likely large enough.
        return float((math.ceil(round(updates) / interval) - 1) * tokens)

    def _corpora(self, node: Node, split: str) -> Text:
        roles = [role for role in node.inputs if role.startswith("corpus")]
        texts = [self._texts.corpus(node.inputs[role], split) for role in roles]
        return Text(sum(text.count for text in texts), sum(text.tokens for text in texts))

    def _tokenizer(self, node: Node) -> Work:
        return Work(tokenizer_bytes(node.settings["tokenizer"]["vocab_size"]))

    def _shards(self, node: Node) -> Work:
        text = self._texts.unread(node, "corpus")
        sizes = [self.models.vocabulary(node.inputs[r]) for r in node.inputs if "tokenizer" in r]
        ids = sum(2 if size < 65_500 else 4 for size in sizes) * text.tokens
        return Work(ids + len(sizes) * _INDEX_BYTES_PER_DOCUMENT * text.count)

    def _task(self, node: Node) -> Work:
        if not node.local:
            raise Unknown("a downloaded task's size is known only once it is read")
        return Work(sum(self._texts.unread(node, r).tokens for r in node.local) * BYTES_PER_TOKEN)

    def _glue_scoring(self, node: Node) -> Work:
        texts = [self._texts.task(node.inputs["task"], split) for split in node.settings["splits"]]
        cap = node.settings.get("max_eval_examples") or math.inf
        examples = sum(min(text.count, cap) for text in texts)
        length = min(texts[0].length + 2, node.settings.get("max_length", math.inf))
        flops = examples * length * self._forward(node, length)
        return Work(_BYTES_PER_SCORED_EXAMPLE * examples, scoring_flops=flops)

    def _lm_scoring(self, node: Node) -> Work:
        settings = node.settings
        text = self._corpora(node, "validation" if settings["holdout_fraction"] else "train")
        windows = text.tokens / settings["stride"]
        shape = self.models.of(node).shapes[0]
        each = decoder_flops(shape, settings["window"])
        flops = windows * settings["window"] * each.layers + text.tokens * each.head
        return Work(_BYTES_PER_SCORED_EXAMPLE * windows, scoring_flops=flops)

    def _vae_scoring(self, node: Node) -> Work:
        settings, text = node.settings, self._texts.unread(node, "corpus")
        count = text.count * (settings["holdout_fraction"] or 1)
        count = min(count, settings["max_examples"] or count)
        each = decoder_flops(self.models.of(node).shapes[-1], round(text.length))
        tokens = count * (text.length + 1) * settings["importance_samples"]
        flops = tokens * (each.layers + each.head)
        return Work(_BYTES_PER_SCORED_EXAMPLE * count, scoring_flops=flops)

    def _answering(self, node: Node) -> Work:
        """Answers are taken to be as long as the references."""
        prompts = self._prompts.of(node, "test" if "test" in node.inputs else "rows")
        each = decoder_flops(self.models.of(node).shapes[0], round(prompts.length))
        flops = prompts.length * each.layers + prompts.answer_tokens * each.head
        size = _BYTES_PER_SCORED_EXAMPLE + BYTES_PER_TOKEN * prompts.answer_tokens
        return Work(prompts.count * size, scoring_flops=prompts.count * flops)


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
