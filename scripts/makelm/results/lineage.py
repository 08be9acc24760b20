"""The size of a run's model, and the training in this study that made it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from makelm.planning.runs import Run
from makelm.planning.steps import Stored
from makelm.store.manifest import Manifest

SNAPSHOT_AXIS = "pretrain_step"
# A step that has none of these trains from scratch, or scores no model.
_ROLES = ("tuning", "model", "answers")


@dataclass(frozen=True)
class Lineage:
    """None where the stored steps don't tell."""

    parameters: int | None = None
    tokens_trained: int | None = None
    """In pretraining and fine-tuning."""
    flops: float | None = None
    """Of pretraining."""
    pretraining_tokens: int | None = None


def trainings_of(
    run: Run, step: Manifest | None, manifest: Callable[[Stored], Manifest | None]
) -> tuple[list[tuple[Manifest, int]], bool]:
    """The trainings that led to the model of the run's `step`, last first, each with its tokens up
    to the checkpoint that was taken. And whether all of them are still stored."""
    chain: list[tuple[Manifest, int]] = []
    # Release 0.1.0 didn't record which of a run's models a step took.
    own, part = step, str(run.arm.get(SNAPSHOT_AXIS))
    while step:
        if step.stage in ("pretrain", "finetune"):
            at_snapshot = step.result.get("snapshots", {}) if step is not own else {}
            chain.append((step, at_snapshot.get(part, step.result.get("tokens", 0))))
        source = _source_of(step, run)
        if "key" in source and "subpath" in source and "chosen" not in step.result:
            part = source["subpath"].rpartition("snapshot-")[2]
        step = manifest(Stored(source["stage"], source["key"])) if "key" in source else None
        if "key" in source and step is None:
            return chain, False
    return chain, True


def lineage_of(
    run: Run, steps: Sequence[Manifest], manifest: Callable[[Stored], Manifest | None]
) -> Lineage:
    """`steps` are the run's own, then those that tuned or ran the model for it."""
    chain, is_whole = trainings_of(run, next(iter(steps), None), manifest)
    if not is_whole:
        return Lineage()
    sizes = [one.result.get("parameters") for one, _ in chain]
    sizes += [one.measurements.get("parameters") for one in steps]
    pretraining = [(one, tokens) for one, tokens in chain if one.stage == "pretrain"]
    flops = [n * one.measurements.get("model_flops_per_token", 0) for one, n in pretraining]
    return Lineage(
        next(filter(None, sizes), None),
        sum(tokens for _, tokens in chain) or None,
        sum(flops) if flops and all(flops) else None,
        sum(tokens for _, tokens in pretraining) or None,
    )


def own_work(manifests: Iterable[Manifest]) -> Iterator[tuple[Manifest, float, float]]:
    """Each computation with its tokens and seconds, so that their sums have shared work once.

    What a run took over from a step that is not among them counts with the first such run.
    """
    runs = {manifest.run: manifest for manifest in manifests}
    listed = {key for key, _ in runs}
    counted: dict[str, dict[str, float]] = {}
    for manifest in runs.values():
        before = {"tokens": 0.0, "seconds": 0.0}
        extra = dict(before)
        for key, reached in manifest.measurements.get("inherited", {}).items():
            if key not in listed:
                known = counted.get(key, before)
                counted[key] = {name: max(known[name], reached[name]) for name in before}
                extra = {name: extra[name] + counted[key][name] - known[name] for name in before}
            before = reached
        is_training = manifest.stage in ("pretrain", "finetune")
        tokens = manifest.result.get("tokens", 0) if is_training else 0
        own = max(0, tokens - before["tokens"])
        yield manifest, own + extra["tokens"], seconds_of(manifest) + extra["seconds"]


def seconds_of(manifest: Manifest) -> float:
    """A resumed run's own clock covers its last job only. The training loop's covers them all,
    and the steps that it went on from."""
    inherited = (one["seconds"] for one in manifest.measurements.get("inherited", {}).values())
    trained = manifest.measurements.get("train_seconds", 0) - max(inherited, default=0)
    return float(max(manifest.seconds, trained))


def _source_of(step: Manifest, run: Run) -> dict[str, Any]:
    """The input that holds the step's model. Of a selection, the winner with the run's seeds."""
    if chosen := step.result.get("chosen"):
        seeds = [f"={seed}" for seed in run.seeds.values()]
        own = [key for folder, key in chosen.items() if _begins(seeds, folder.split(","))]
        key = (own or list(chosen.values()))[0]
        return next(one for one in step.inputs.values() if one["key"] == key)
    return next((step.inputs[role] for role in _ROLES if role in step.inputs), {})


def _begins(seeds: list[str], labels: list[str]) -> bool:
    return all(label.endswith(seed) for label, seed in zip(labels, seeds, strict=False))
