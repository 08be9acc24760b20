"""The work of scoring a task, for the estimate."""

from makelm.benchmarks.likelihood.tasks import ALL_TASKS
from makelm.cost.nodes import Node, Unknown
from makelm.cost.texts import BYTES_PER_TOKEN
from makelm.cost.work import Work, WorkCounter
from makelm.planning.flops import decoder_flops

_BYTES_PER_SCORED_EXAMPLE = 220
# Of a task's text before it is read. The built-in ones range from BoolQ's 1% to all of BLiMP.
_SHARE_IN_CHOICES = 0.4
_TOKENS_PER_EXAMPLE = 100


def count_scoring(counter: WorkCounter, node: Node) -> Work:
    """As for a causal LM, which reads each context once."""
    rows, contexts, continuations = _sizes(counter, counter.nodes[node.inputs["task"]])
    length = max(1, round((contexts + continuations) / rows))
    each = decoder_flops(counter.models.of(node).shapes[0], length)
    flops = (contexts + continuations) * each.layers + continuations * each.head
    counter.assumptions["a causal LM's work for 'benchmark: likelihood'"] = None
    return Work(_BYTES_PER_SCORED_EXAMPLE * rows, scoring_flops=flops)


def _sizes(counter: WorkCounter, task: Node) -> tuple[float, float, float]:
    """The rows, and the tokens of all contexts and of all continuations."""
    if task.manifest:
        counter.texts.assume_bytes_per_token()
        contexts, continuations = task.result["context_bytes"], task.result["continuation_bytes"]
        return task.result["rows"], contexts / BYTES_PER_TOKEN, continuations / BYTES_PER_TOKEN
    known = ALL_TASKS.get(task.settings["task"])
    texts = [counter.texts.unread(task, role) for role in task.local if role.startswith("scored")]
    if texts:
        rows = max(1, sum(text.count for text in texts))
        length = sum(text.tokens for text in texts) / rows
    elif known and known.official_rows:
        rows, length = known.official_rows, _TOKENS_PER_EXAMPLE
        counter.assumptions[f"{length} tokens an example in tasks that aren't downloaded"] = None
    else:
        raise Unknown(f"{task.name} has not been read yet")
    if limit := task.settings["max_examples"]:
        rows = min(rows, limit * max(1, len(known.members) if known else 1))
    in_choices = _SHARE_IN_CHOICES * rows * length
    return rows, (1 + task.settings.get("shots", 0)) * rows * length - in_choices, in_choices
