"""The compute that a study's stored steps took, by entry."""

from collections import defaultdict
from collections.abc import Sequence

from makelm.reporting.findings import Findings
from makelm.reporting.protocol import Note
from makelm.reporting.sheets import Sheet
from makelm.store.manifest import Manifest
from makelm.study.resources import Resources
from makelm.study.steps import Stored
from makelm.units import format_bytes, format_count, format_duration

_HEADINGS = ["work", "steps", "time", "core-hours", "GPU-hours", "tokens", "FLOPs", "disk"]
_SHARED_WORK = {"download": "downloads", "preprocess": "preprocessing"}


def compute_sheet(findings: Findings) -> Sheet:
    groups = defaultdict(list)
    for key, step in findings.outline.steps.items():
        if manifest := findings.results.manifest(Stored(step.stage, key)):
            groups[_SHARED_WORK.get(step.stage) or f"{step.entry} ({step.stage})"].append(manifest)
    everything = [manifest for manifests in groups.values() for manifest in manifests]
    lines = [[name, *_totals(each)] for name, each in [*groups.items(), ("total", everything)]]
    devices = {each.hardware.get("gpu") or each.hardware["cpu"] for each in everything}
    notes = [
        "Every finished step of this study, whenever it ran, the cells that lost a selection too. "
        "Time is summed over steps. Queues, start-up, failed attempts and the parallel parts of "
        "preprocessing are not counted.",
        "Tokens are those trained on. FLOPs are counted for the pretraining of BERT and GPT only.",
        *([f"Ran on: {', '.join(sorted(devices))}."] if devices else []),
    ]
    used = [index for index, total in enumerate(lines[-1]) if total]
    headings, *lines = ([line[index] for index in used] for line in (_HEADINGS, *lines))
    return Sheet("Compute used", headings, lines, 1, list(map(Note, notes)))


def seconds_of(manifest: Manifest) -> float:
    """A resumed run's own clock covers its last job only; the training loop's covers them all."""
    return float(max(manifest.seconds, manifest.measurements.get("train_seconds", 0)))


def _totals(manifests: Sequence[Manifest]) -> list[str]:
    seconds = core_hours = gpu_hours = tokens = flops = size = 0.0
    for manifest in manifests:
        resources, own = Resources.model_construct(**manifest.resources), seconds_of(manifest)
        seconds += own
        core_hours += own / 3600 * (resources.threads or 1) * resources.num_ranks
        gpu_hours += own / 3600 * resources.gpus * resources.nodes
        size += sum(output["bytes"] for output in manifest.outputs.values())
        if manifest.stage in ("pretrain", "finetune"):
            trained = manifest.result.get("tokens", 0)
            tokens += trained
            flops += trained * manifest.measurements.get("flops_per_token", 0)
    return [
        f"{len(manifests):,}",
        format_duration(seconds),
        *(_hours(hours) for hours in (core_hours, gpu_hours)),
        format_count(tokens) if tokens else "",
        f"{flops:.2e}" if flops else "",
        format_bytes(size),
    ]


def _hours(hours: float) -> str:
    return "" if not hours else "<0.01" if hours < 0.005 else f"{hours:,.2f}"
