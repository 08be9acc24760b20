"""Runs that went on from a trained model with its seed, and so drew its batches again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from makelm.planning.steps import Step, Stored
from makelm.store.corrections import Correction
from makelm.store.manifest import Manifest, read_manifest
from makelm.store.store import MANIFEST, Store

_TRAINING_ROLES = {"sft_trial": "train", "ni_trial": "train", "glue_trial": "task"}


def _ancestors(manifest: Manifest, store: Store, name: str | None) -> Iterator[Manifest]:
    """The runs on the way to the model that this one started from, which is at `name` in its
    parent. Where that isn't known, all of a selection's seeds are taken."""
    source = manifest.inputs.get("model") or manifest.inputs.get("tuning") or {}
    if "key" in source:
        parent = store.manifest(Stored(source["stage"], source["key"]))
    elif "path" in source:  # Perhaps the results of another workdir.
        folder = Path(source["path"]).resolve()
        parent = _beside(folder)
        store = Store(folder.parents[3]) if parent else store
    else:
        return
    parents = [parent]
    if parent and parent.kind == "select":
        folder = store.folder(Stored(source["stage"], source["key"]))
        replicates = [name.partition("/")[0]] if name else parent.result["chosen"]
        parents = [read_manifest(folder / replicate / MANIFEST) for replicate in replicates]
    for each in filter(None, parents):
        yield each
        yield from _ancestors(each, store, None)


def _beside(folder: Path) -> Manifest | None:
    in_store = len(folder.parents) > 3 and folder.parents[2].name == "store"
    return read_manifest(folder.parent / MANIFEST) if in_store else None


def _drawn(run: Manifest) -> list[Any]:
    """For each stream of examples, all that decided its order but the seed."""
    if role := _TRAINING_ROLES.get(run.kind):
        return [run.inputs[role]["digest"]]
    length = None if run.kind == "vae" else run.settings["sequence_length"]
    counts = [corpus.get("train", {}) for corpus in run.result.get("corpora", ())]
    streams = [(length, each.get("documents", 0), each.get("tokens", 0)) for each in counts]
    if run.kind == "clm":
        return streams
    # Pools that begin alike were shuffled alike, if their sizes took as many pairs of bits.
    size = sum(tokens // (length - 2) if length else texts for _, texts, tokens in streams)
    return [(streams[:1], (size.bit_length() + 1) // 2)]


def _missed_examples(run: Manifest) -> bool:
    """After a whole epoch of tuning there is nothing new to see, in any order."""
    if run.kind not in _TRAINING_ROLES:
        return True
    return bool(run.result["steps"] * run.settings["batch_size"] < run.result["train_examples"])


def _replayed(step: Step, manifest: Manifest, store: Store) -> bool:
    source = step.inputs.get("model")
    return manifest.status == "ok" and any(
        (earlier.kind, earlier.status) == (manifest.kind, "ok")
        and earlier.settings["seed"] == manifest.settings["seed"]
        and _missed_examples(earlier)
        and any(a == b for a, b in zip(_drawn(earlier), _drawn(manifest), strict=False))
        for earlier in _ancestors(manifest, store, getattr(source, "subpath", None))
    )


CORRECTIONS = [
    Correction(
        "continuations-see-new-data",
        ("clm", "mlm", "vae", *_TRAINING_ROLES),
        "it was trained on the batches of the run that it continues, in the same order",
        _replayed,
    )
]
