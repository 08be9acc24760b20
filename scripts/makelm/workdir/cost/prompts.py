"""The number and length of the prompts in an NI or `sft` step, from a sample of its files."""

import json
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from makelm.files import read_json
from makelm.workdir.cost.nodes import Node, Nodes, Source, Unknown
from makelm.workdir.cost.texts import BYTES_PER_TOKEN, Texts

_SAMPLED_TASKS = 24
_ANSWER_SHARE = 0.3
_ROW_MARKUP_TOKENS = 20


@dataclass(frozen=True)
class Prompts:
    count: float
    prompt_tokens: float
    answer_tokens: float

    @property
    def length(self) -> float:
        return self.prompt_tokens + self.answer_tokens


@dataclass(frozen=True)
class _Task:
    """Lengths in tokens."""

    instances: int
    definition: float
    example: float
    given: float
    answer: float
    about_bytes: int
    instance_bytes: float


class PromptSets:
    def __init__(self, nodes: Nodes, texts: Texts) -> None:
        self._nodes, self._texts = nodes, texts
        self._tasks = cache(self._sample_tasks)

    def of(self, node: Node, role: str) -> Prompts:
        """As the step `node` encodes its input `role`."""
        source = node.inputs[role]
        self._texts.assume_bytes_per_token()
        if self._nodes[source].kind == "ni_instances":
            return self._instances(source, node.settings)
        return self._rows(self._nodes[source], node.settings)

    def instance_bytes(self, source: Source) -> float:
        count, tasks = self._tasks(source)
        size = sum(task.about_bytes + task.instances * task.instance_bytes for task in tasks)
        return count * size / sum(task.instances for task in tasks)

    def prediction_bytes(self, source: Source) -> float:
        """In Tk-Instruct's format each prediction comes with its instance and its whole task."""
        count, tasks = self._tasks(source)
        sizes = [task.about_bytes + 2 * task.instance_bytes for task in tasks]
        return count * fmean(sizes, [task.instances for task in tasks])

    def _instances(self, source: Source, settings: dict[str, Any]) -> Prompts:
        (count, tasks), encoding = self._tasks(source), settings["encoding"]
        shown = encoding["num_pos_examples"] + encoding["num_neg_examples"]
        lengths = [
            encoding["add_task_definition"] * task.definition + shown * task.example + task.given
            for task in tasks
        ]
        weights = [task.instances for task in tasks]
        return Prompts(
            count,
            fmean([min(length, settings["max_source_length"]) for length in lengths], weights),
            fmean([min(task.answer + 1, settings["max_target_length"]) for task in tasks], weights),
        )

    def _sample_tasks(self, source: Source) -> tuple[float, list[_Task]]:
        node = self._nodes[source]
        cap = node.settings["cap"] or (100 if node.settings["split"] == "test" else None)
        try:
            if node.manifest:
                total = node.result["tasks"]
                with (node.folder / "tasks.jsonl").open("rb") as lines:
                    rows = map(json.loads, islice(lines, 0, None, -(-total // _SAMPLED_TASKS)))
                    tasks = [_measure(row["about"], row["instances"]) for row in rows]
                return node.result["instances"], tasks
            paths = self._task_files(node)
            sample = map(read_json, paths[:: -(-len(paths) // _SAMPLED_TASKS)])
            tasks = [_measure(task, task["Instances"][:cap]) for task in sample]
            return len(paths) * fmean(task.instances for task in tasks), tasks
        except (OSError, ValueError, LookupError, TypeError):
            raise Unknown(f"{node.name} has not been read yet") from None

    def _task_files(self, node: Node) -> list[Path]:
        if local := node.local.get("tasks"):
            return [Path(local.root, name) for name in local.files]
        folder = self._nodes.files_of(node.inputs["tasks"])
        # An archive holds the tasks of every split.
        is_split = self._nodes[node.inputs["tasks"]].kind == "ni_tasks"
        return sorted(folder.glob("tasks/*.json")) if is_split else []

    def _rows(self, rows: Node, settings: dict[str, Any]) -> Prompts:
        if rows.manifest:
            count = rows.result["rows"]
            length = rows.output_bytes / BYTES_PER_TOKEN / count - _ROW_MARKUP_TOKENS
        else:
            text, holdout = self._texts.unread(rows, "rows"), rows.settings["holdout"]
            count, length = text.count, text.length
            if holdout:
                count *= abs((holdout["split"] == "train") - holdout["fraction"])
            count = min(count, rows.settings["cap"] or count)
        length = max(2, min(length, settings["max_length"] or length))
        return Prompts(count, (1 - _ANSWER_SHARE) * length, _ANSWER_SHARE * length)


def _measure(about: dict[str, Any], instances: list[dict[str, Any]]) -> _Task:
    def tokens(*texts: object) -> float:
        return sum(len(str(text).encode()) for text in texts) / BYTES_PER_TOKEN

    examples = [tokens(e["input"], e["output"]) for e in about.get("Positive Examples") or []]
    # The words around each part, such as "Positive Example 1 - Input:", take about ten tokens.
    return _Task(
        len(instances),
        tokens(about["Definition"]),
        10 + fmean(examples or [0]),
        10 + fmean(tokens(instance["input"]) for instance in instances),
        fmean(tokens(instance["output"][0]) for instance in instances),
        len(json.dumps({name: part for name, part in about.items() if name != "Instances"})),
        len(json.dumps(instances)) / len(instances),
    )
