"""The size of a corpus or a task: counted where it is stored, and else judged by its bytes."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from makelm.study.corpus_files import corpus_format
from makelm.study.glue_tasks import ALL_TASKS
from makelm.study.steps import Local
from makelm.workdir.cost.nodes import Node, Nodes, Source, Unknown

BYTES_PER_TOKEN = 4.5
_COMPRESSION = 3
_SAMPLE_BYTES = 1 << 20
_TOKENS_PER_SENTENCE = 25
_TOKENS_PER_EXAMPLE = 50


@dataclass(frozen=True)
class Text:
    """Documents, sentences or examples."""

    count: float
    tokens: float

    @property
    def length(self) -> float:
        return self.tokens / max(1, self.count)


class Texts:
    def __init__(self, nodes: Nodes, assumptions: dict[str, None]) -> None:
        self._nodes, self._assumptions = nodes, assumptions
        self.corpus, self.task = cache(self._corpus), cache(self._task)

    def assume_bytes_per_token(self) -> None:
        self._assumptions[f"{BYTES_PER_TOKEN} bytes a token in text not yet tokenized"] = None

    def unread(self, node: Node, role: str) -> Text:
        """The files of one input of a planned step."""
        if role in node.local:
            text = _judge(node.local[role])
        else:
            download = self._nodes[node.inputs[role]]
            self._nodes.files_of(node.inputs[role])
            assert download.manifest
            sizes = download.manifest.outputs.items()
            size = sum(_expansion(Path(name)) * output["bytes"] for name, output in sizes)
            text = Text(size / BYTES_PER_TOKEN / _TOKENS_PER_SENTENCE, size / BYTES_PER_TOKEN)
        self.assume_bytes_per_token()
        share = min(1.0, (node.settings.get("max_documents") or text.count) / max(1, text.count))
        return Text(share * text.count, share * text.tokens)

    def _corpus(self, source: Source, split: str) -> Text:
        """`split` is `train` or `validation`."""
        node = self._nodes[source]
        if "tokens" in (counts := node.result.get(split, {})):
            return Text(counts["documents"], counts["tokens"])
        if node.kind == "megatron_check":
            tokens = node.result.get("tokens") or node.local["pair"].size_bytes / 2
            return Text(1, tokens if split == "train" else 0)
        text, held_out = self.unread(node, "corpus"), node.settings.get("holdout_fraction", 0.0)
        share = 1 - held_out if split == "train" else held_out
        is_split = node.settings.get("documents") == "sentences"
        count = text.tokens / _TOKENS_PER_SENTENCE if is_split else text.count
        return Text(share * count, share * text.tokens)

    def _task(self, source: Source, split: str) -> Text:
        node = self._nodes[source]
        if node.manifest:
            size = node.manifest.outputs.get(f"{split}.json", {}).get("bytes", 0)
            self.assume_bytes_per_token()
            return Text(node.result["rows"].get(split, 0), size / BYTES_PER_TOKEN)
        if split in node.local:
            return self.unread(node, split)
        if node.local:
            return Text(0, 0)
        note = (
            f"GLUE's official sizes, at {_TOKENS_PER_EXAMPLE} tokens an example, until it is read"
        )
        if node.settings.get("task") not in ALL_TASKS:
            raise Unknown(f"{node.name} has not been read yet")
        self._assumptions[note] = None
        rows = ALL_TASKS[node.settings["task"]].official_rows.get(split, 0)
        return Text(rows, rows * _TOKENS_PER_EXAMPLE)


@cache
def _judge(source: Local) -> Text:
    """Its lines, as dense as at the start of its first file."""
    first = Path(source.root, source.files[0])
    tokens = source.size_bytes * _expansion(first) / BYTES_PER_TOKEN
    if _expansion(first) > 1 or first.suffix == ".json":
        return Text(tokens / _TOKENS_PER_EXAMPLE, tokens)
    with first.open("rb") as handle:
        sample = handle.read(_SAMPLE_BYTES)
    lines = sum(bool(line.strip()) for line in sample.splitlines())
    return Text(lines * source.size_bytes / max(1, len(sample)), tokens)


def _expansion(path: Path) -> int:
    name = corpus_format(path)
    return _COMPRESSION if "+" in name or name == "parquet" else 1
