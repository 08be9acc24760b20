"""Keeps a run that starts from a trained model off the batches that this model has had.

Pretraining goes on with what the study's earlier runs left of the current pass. Where those are
not known, and in fine-tuning, the order is drawn independently of theirs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.planning.content import checksum
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.store.manifest import Manifest, read_manifest
from makelm.store.store import MANIFEST
from makelm.training.sampling import Leg

_RECORD = "data_order"

Reading = dict[str, Any]
"""One run's leg through one `stream`, with the `corpora` and the row `length` of that."""


@dataclass(frozen=True)
class DataOrder:
    seed: int
    """For the order, the masks and the noise."""
    earlier: list[list[Leg]]
    """For each stream of rows: one for each corpus, or one for all if they are pooled."""


@dataclass(frozen=True)
class Sampling:
    """How an objective draws its examples."""

    step_type: str
    legs: Callable[[Manifest, int, int], list[Leg]]
    """What a run with this seed drew from each stream in so many steps."""
    pools_corpora: bool = True
    """Whether all corpora form one stream, where they have no weights."""
    has_rows: bool = True
    """Whether examples are rows of `sequence_length` tokens, rather than whole sentences."""


def pretraining_order(context: StepContext, sampling: Sampling, *, may_be_ours: bool) -> DataOrder:
    """`may_be_ours`: whether the starting model could come from a run of makelm."""
    seed = context.settings["seed"]
    corpora = [context.input_results.get(role, {}) for role in context.roles("corpus")]
    streams = _streams(sampling, context.settings, corpora)
    if "model" not in context.paths:
        return DataOrder(seed, [[] for _ in streams])
    past, is_whole = _past(context, sampling, may_be_ours)
    if not is_whole:
        seed = seed_after(context.paths["model"], seed)
    elif any(_overlap(reading, stream) for reading in past for stream in streams):
        seed = _mixed(seed, len(past))
    context.measurements[_RECORD] = {"seed": seed, "earlier": past, "is_whole": is_whole}
    legs = [
        [Leg(one["seed"], one["draws"]) for one in past if one["stream"] == stream["stream"]]
        for stream in streams
    ]
    return DataOrder(seed, legs)


def seed_after(model: Path, seed: int) -> int:
    """A seed that no run on the way to `model` can have used, wherever the folder came from."""
    weights = [*model.glob("*.safetensors"), *model.glob("pytorch_model*.bin")]
    return _mixed(seed, [checksum(path) for path in sorted(weights)])


def _mixed(seed: int, salt: object) -> int:
    return int(digest_of([seed, salt])[:12], 16)


def _overlap(first: Reading, second: Reading) -> bool:
    """Rows of another length lie elsewhere in the text, whatever their numbers."""
    shared = set(first["corpora"]) & set(second["corpora"])
    return bool(shared) and first["length"] == second["length"]


def _past(
    context: StepContext, sampling: Sampling, may_be_ours: bool
) -> tuple[list[Reading], bool]:
    """What the starting model has read, oldest first, and whether that is all."""
    folder = context.paths["model"].resolve()
    # A folder that is read in place has only its own files in the key.
    parent = read_manifest(folder.parent / MANIFEST) if "model" in context.input_results else None
    if parent is None or parent.kind != sampling.step_type:
        return [], not may_be_ours
    record = parent.measurements.get(_RECORD) or {
        "seed": parent.settings["seed"], "earlier": [], "is_whole": "model" not in parent.inputs,
    }  # fmt: skip
    steps = int(folder.name.partition("snapshot-")[2] or parent.result["steps"])
    streams = _streams(sampling, parent.settings, parent.result["corpora"])
    legs = sampling.legs(parent, record["seed"], steps)
    own = [stream | leg._asdict() for stream, leg in zip(streams, legs, strict=True)]
    return [*record["earlier"], *own], record["is_whole"]


def _streams(
    sampling: Sampling, settings: dict[str, Any], corpora: list[dict[str, Any]]
) -> list[Reading]:
    """A corpus goes by its counts: a continuation has shards of its own, with the same tokens."""
    counts = [corpus.get("train", {}) for corpus in corpora]
    names = [f"{each.get('tokens')} tokens in {each.get('documents')} texts" for each in counts]
    length = settings["sequence_length"] if sampling.has_rows else None
    cut = [length, settings.get("split"), settings["holdout_fraction"]]
    is_pooled = sampling.pools_corpora and not settings.get("corpus_weights")
    return [
        {"stream": digest_of([pooled, cut]), "corpora": pooled, "length": length}
        for pooled in ([names] if is_pooled else [[name] for name in names])
    ]
