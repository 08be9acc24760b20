"""The work of GLUE's steps, for the estimate."""

import math

from makelm.benchmarks.glue.tasks import ALL_TASKS
from makelm.cost.head_tuning import forward_flops
from makelm.cost.nodes import Node, Source, Unknown
from makelm.cost.texts import BYTES_PER_TOKEN, TOKENS_PER_EXAMPLE, Text
from makelm.cost.work import BYTES_PER_SCORED_EXAMPLE, Pace, Work, WorkCounter


def count_tuning(counter: WorkCounter, node: Node) -> Work:
    def pace(node: Node) -> Pace:
        settings, text = node.settings, counter.once(_split, node.inputs["task"], "train")
        count = min(text.count, settings["max_train_examples"] or text.count)
        count = min(count, 2 * (settings["examples_per_label"] or count))
        count *= settings["train_fraction"] or 1
        return Pace.of(node, count, min(text.length + 2, settings["max_length"]))

    return counter.training(node, pace, lambda row: [forward_flops(counter, node, row, 1 / row)])


def count_scoring(counter: WorkCounter, node: Node) -> Work:
    texts = [counter.once(_split, node.inputs["task"], one) for one in node.settings["splits"]]
    cap = node.settings.get("max_eval_examples") or math.inf
    examples = sum(min(text.count, cap) for text in texts)
    length = min(texts[0].length + 2, node.settings.get("max_length", math.inf))
    row = max(1, round(length))
    each = forward_flops(counter, node, row, 1 / row)
    flops = examples * length * (each.layers + each.head)
    return Work(BYTES_PER_SCORED_EXAMPLE * examples, scoring_flops=flops)


def _split(counter: WorkCounter, task: Source, split: str) -> Text:
    node = counter.nodes[task]
    if node.manifest:
        size = node.manifest.outputs.get(f"{split}.json", {}).get("bytes", 0)
        counter.texts.assume_bytes_per_token()
        return Text(node.result["rows"].get(split, 0), size / BYTES_PER_TOKEN)
    if node.local:
        return counter.texts.unread(node, split) if split in node.local else Text(0, 0)
    if node.settings.get("task") not in ALL_TASKS:
        raise Unknown(f"{node.name} has not been read yet")
    note = f"GLUE's official sizes, at {TOKENS_PER_EXAMPLE} tokens an example, for unread tasks"
    counter.assumptions[note] = None
    rows = ALL_TASKS[node.settings["task"]].official_rows.get(split, 0)
    return Text(rows, rows * TOKENS_PER_EXAMPLE)
