"""The size of a corpus: counted where it is stored, and else judged by its bytes."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from makelm.cost.nodes import NOT_FETCHED, Node, Nodes, Source, Unknown
from makelm.planning.cleaning import CLEANING_KINDS
from makelm.planning.corpus_files import corpus_format
from makelm.planning.sources import HUB_FILES
from makelm.planning.steps import Local

BYTES_PER_TOKEN = 4.5
_COMPRESSION = 3
_SAMPLE_BYTES = 1 << 20
TOKENS_PER_EXAMPLE = 50
_USUAL_TOKENS = {"sentences": 25, "lines": TOKENS_PER_EXAMPLE, "blank_lines": 600}
_BOUNDARIES = {"sentences": rb"[.!?]\s", "lines": rb"\n", "blank_lines": rb"\n\s*\n"}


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
        self.corpus = cache(self._corpus)

    def assume_bytes_per_token(self) -> None:
        self._assumptions[f"{BYTES_PER_TOKEN} bytes a token in text not yet tokenized"] = None

    def unread(self, node: Node, role: str) -> Text:
        """The files of one input of a planned step."""
        maker = None if role in node.local else self._nodes[node.inputs[role]]
        if maker and maker.kind in CLEANING_KINDS:
            text = self._cleaned(maker)
        elif maker and maker.kind == HUB_FILES.name:
            text = self._fetched(maker)
        else:
            source = node.local.get(role) or self._downloaded(node.inputs[role])
            text = _judge(source, node.settings.get("documents", "lines"))
        self.assume_bytes_per_token()
        if maker and maker.kind == "hub_corpus":
            return text  # Its download stopped at max_documents.
        share = min(1.0, (node.settings.get("max_documents") or text.count) / max(1, text.count))
        return Text(share * text.count, share * text.tokens)

    def _fetched(self, node: Node) -> Text:
        """Of a download by `files` or `max_tokens`."""
        if node.manifest:
            return Text(node.result["documents"], node.result["text_bytes"] / BYTES_PER_TOKEN)
        if node.settings["files"] or node.settings["max_documents"]:
            raise Unknown(f"{node.name} {NOT_FETCHED}")
        self._assumptions["a corpus that is yet to be fetched has its max_tokens"] = None
        tokens, usual = node.settings["max_bytes"] / BYTES_PER_TOKEN, _USUAL_TOKENS["blank_lines"]
        return Text(tokens / usual, tokens)

    def _cleaned(self, node: Node) -> Text:
        if stages := node.result.get("stages"):
            return Text(stages[-1]["documents"], stages[-1]["bytes"] / BYTES_PER_TOKEN)
        self._assumptions["cleaning that is yet to run keeps all of its text"] = None
        return self.unread(node, "corpus")

    def _downloaded(self, source: Source) -> Local:
        """Its files, the largest first."""
        folder, node = self._nodes.files_of(source).parent, self._nodes[source]
        outputs = node.manifest.outputs if node.manifest else {}
        names = sorted(outputs, key=lambda name: -outputs[name]["bytes"])
        if not names or not (folder / names[0]).is_file():
            raise Unknown(f"{node.name} {NOT_FETCHED}")
        return Local(str(folder), tuple(names), (), "", node.output_bytes)

    def _corpus(self, source: Source, split: str) -> Text:
        """`split` is `train` or `validation`."""
        node = self._nodes[source]
        if "tokens" in (counts := node.result.get(split, {})):
            return Text(counts["documents"], counts["tokens"])
        if node.kind == "megatron_check":
            if split != "train":
                return Text(0, 0)
            pair = node.local["pair"]
            return Text(1, Path(pair.root, pair.files[0]).stat().st_size / 2)
        text, held_out = self.unread(node, "corpus"), node.settings.get("holdout_fraction", 0.0)
        share = 1 - held_out if split == "train" else held_out
        return Text(share * text.count, share * text.tokens)


@cache
def _judge(source: Local, documents: str) -> Text:
    """Its documents, as dense as at the start of its first file."""
    first = Path(source.root, source.files[0])
    tokens = source.size_bytes * _expansion(first) / BYTES_PER_TOKEN
    if _expansion(first) > 1 or first.suffix == ".json":
        return Text(tokens / _USUAL_TOKENS.get(documents, _USUAL_TOKENS["blank_lines"]), tokens)
    with first.open("rb") as handle:
        sample = handle.read(_SAMPLE_BYTES)
    if sample.startswith(b"{") and documents != "sentences":
        documents = "lines"
    if documents == "files":
        return Text(len(source.files), tokens)
    count = sum(bool(part.strip()) for part in re.split(_BOUNDARIES[documents], sample))
    return Text(count * source.size_bytes / max(1, len(sample)), tokens)


def _expansion(path: Path) -> int:
    name = corpus_format(path)
    return _COMPRESSION if "+" in name or name == "parquet" else 1
