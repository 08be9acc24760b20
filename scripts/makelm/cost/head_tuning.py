"""The work of steps that read labelled examples, tune a head on them, or score with it."""

import math
from dataclasses import replace

from makelm.cost.nodes import Node, Source, Unknown
from makelm.cost.texts import BYTES_PER_TOKEN, Text
from makelm.cost.work import BYTES_PER_SCORED_EXAMPLE, Pace, Work, WorkCounter
from makelm.planning.flops import Flops, encoder_flops

# Until a file is read, its examples are taken to fill this share of a window.
_USUAL_FILL = 1 / 3


def count_reading(counter: WorkCounter, node: Node) -> Work:
    if not node.local:
        raise Unknown("a downloaded task's size is known only once it is read")
    return Work(BYTES_PER_TOKEN * sum(counter.texts.unread(node, r).tokens for r in node.local))


def count_window_tuning(counter: WorkCounter, node: Node) -> Work:
    def pace(node: Node) -> Pace:
        text = _windows(counter, node, "train", node.settings["max_train_examples"])
        return Pace.of(node, text.count * (node.settings["train_fraction"] or 1), text.length)

    return counter.training(node, pace, lambda row: [forward_flops(counter, node, row, 1)])


def count_window_scoring(counter: WorkCounter, node: Node) -> Work:
    cap = node.settings["max_eval_examples"]
    texts = [_windows(counter, node, split, cap) for split in ("validation", "test")]
    each = forward_flops(counter, node, max(1, round(texts[0].length)), 1)
    return Work(
        BYTES_PER_SCORED_EXAMPLE * sum(text.count for text in texts),
        scoring_flops=sum(text.tokens for text in texts) * (each.layers + each.head),
    )


def forward_flops(counter: WorkCounter, node: Node, row: int, scored_share: float) -> Flops:
    """Of a model whose head is too small to count."""
    shape = replace(counter.models.of(node).shapes[0], vocab_size=0)
    return encoder_flops(shape, row, scored_share)


def _windows(counter: WorkCounter, node: Node, split: str, cap: int | None) -> Text:
    max_length = node.settings["max_length"]
    text = counter.once(_examples, node.inputs["task"], split, max_length)
    count = min(text.count, cap or math.inf)
    return Text(count * max(1, text.length / max_length), count * text.length)


def _examples(counter: WorkCounter, task: Source, split: str, max_length: int) -> Text:
    node = counter.nodes[task]
    if node.manifest:
        counter.texts.assume_bytes_per_token()
        size = node.result["characters"].get(split, 0)
        return Text(node.result["rows"].get(split, 0), size / BYTES_PER_TOKEN)
    tokens = counter.texts.unread(node, split).tokens if split in node.local else 0
    return Text(tokens / (_USUAL_FILL * max_length), tokens)
