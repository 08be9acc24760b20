"""The model card: how to load the model, and its scores, data, settings and compute.

It is meant to be published, so it has no host, no path but a file's own name, and no URL's query.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from makelm.config.document import to_yaml
from makelm.config.resources import Resources
from makelm.export.loading import ADAPTER, TASKS, auto_class_name, loading_code
from makelm.export.provenance import Provenance, Score, Training
from makelm.planning.decisions import DECIDING_ROLES
from makelm.planning.mixtures import VALIDATION
from makelm.planning.model_checks import BASE_LINK, is_adapter, read_config
from makelm.planning.runs import describe
from makelm.planning.steps import Stored
from makelm.planning.vae_models import is_vae_folder
from makelm.report.text_formats import markdown_text
from makelm.results.lineage import own_work
from makelm.results.runs import StoredSteps
from makelm.store.manifest import Manifest
from makelm.units import counted, format_count, format_duration

Source = dict[str, Any]
"""An input, as a manifest records it."""

_METHODS = ("lora", "p_tuning")


def model_card(model: Provenance, folder: Path) -> str:
    """`folder` holds the exported files."""
    stored, trainings = model.results.stored, model.trainings[::-1]
    parts = [
        f"---\n{to_yaml(_metadata(model, folder))}---",
        f"# {markdown_text(model.name)}",
        markdown_text(_summary(model)),
        "## Use",
        *_use(folder),
        "## Scores",
        *_scores(list(model.scores())),
        "## Data",
        _table(
            ["Training", "Input", "From", "Size"],
            (line for one in trainings for line in _data(one.manifest, stored)),
        ),
        *_bullets(_notes(model)),
        "## Compute",
        _table(
            ["Training", "Tokens", "FLOPs", "Time", "Hardware", "Precision", "Software"],
            map(_compute, trainings),
        ),
        "This is the training of these weights alone, without a grid's other configurations, "
        "preprocessing, scoring or queues.",
        "## Settings",
    ]
    for manifest in (one.manifest for one in trainings):
        parts += [f"### {markdown_text(_title(manifest))}", _code(_settings(manifest), "yaml")]
        if prepared := _preparation(manifest, stored):
            parts += ["Its data was prepared with:", _code(to_yaml(prepared, 100), "yaml")]
    return "\n\n".join(parts) + "\n"


def _metadata(model: Provenance, folder: Path) -> dict[str, Any]:
    stored = model.results.stored
    origins = (
        (role, origin)
        for training in model.trainings[::-1]
        for role, source in training.manifest.inputs.items()
        if role != VALIDATION and not _has_no_weight(training.manifest, role)
        for origin in _upstream(source, stored)
    )
    hub = [(role, one) for role, one in origins if "repo" in one.settings]
    metadata = {
        "library_name": None
        if is_vae_folder(folder)
        else "peft"
        if is_adapter(folder)
        else "transformers",
        "pipeline_tag": None
        if is_vae_folder(folder)
        else TASKS.get(auto_class_name(read_config(folder))),
        "base_model": _unique(one.settings["repo"] for role, one in hub if role == "model"),
        "datasets": _unique(one.settings["repo"] for _, one in hub if "subset" in one.settings),
        "tags": ["makelm"],
    }
    return {name: value for name, value in metadata.items() if value}


def _summary(model: Provenance) -> str:
    run, own = model.outcome.run, model.trainings[0].manifest
    size = own.result.get("parameters") or model.outcome.lineage.parameters
    made = "Pretrained" if own.stage == "pretrain" else f"Fine-tuned from {_public(run.model)}"
    labels = describe(_public(model.outcome.labels))
    sentences = [
        f"A model of {size:,} parameters." if size else "",
        f"{made} with makelm, as the entry '{run.entry}'{f' ({labels})' if labels else ''}.",
    ]
    if selection := model.outcome.selection:
        count = len({role.partition("/")[0] for role in selection.inputs})
        by = f"{selection.settings['split']} {selection.settings['metric']}"
        sentences.append(
            f"Its hyperparameters are the best of {count} configurations by {by}, "
            "so that score is a little optimistic."
        )
    if not model.is_whole:
        sentences.append("An earlier training is no longer stored, and is missing below.")
    return " ".join(filter(None, sentences))


def _use(folder: Path) -> Iterator[str]:
    yield "With this folder's path in `folder`, such as `huggingface_hub.snapshot_download` gives:"
    yield _code(code := loading_code(folder), "python")
    if is_vae_folder(folder):
        yield "`latent.safetensors` joins the two halves. `makelm generate` runs the whole VAE."
    elif is_adapter(folder):
        yield f"The tuning learned virtual tokens. `{BASE_LINK}/` has the model beneath them."
    elif (folder / ADAPTER).is_dir():
        yield f"The LoRA adapter is merged into the weights. `{ADAPTER}/` has it alone, for peft."
    if "trust_remote_code" in code:
        yield "The architecture is in this folder's Python files. Read them before you run them."


def _scores(scores: Sequence[Score]) -> Iterator[str]:
    headings = ["Entry", "Metric", "Score", "Examples", "The study's table, over all seeds"]
    direct = [score for score in scores if not score.is_after_tuning]
    yield _table(headings, map(_score, direct)) if direct else "The study has not scored it."
    if tuned := [score for score in scores if score.is_after_tuning]:
        yield "After fine-tuning these weights:"
        yield _table(headings, map(_score, tuned))


def _score(score: Score) -> list[str]:
    column, found = score.cell.column, [one for _, one in score.runs]
    direction = {True: " ↑", False: " ↓", None: ""}[column.declared.higher_is_better]
    num_constant = sum(bool(one.get("constant")) for one in found)
    some = f" in {num_constant}" * (num_constant < len(found))
    remarks = {
        f"mean of {len(found)} seeds": len(found) > 1,
        f"constant predictions{some}": num_constant > 0,
        "not the official set": any(one.get("official") is False for one in found)
        and (not score.table.spec.tasks or column.task in score.table.spec.tasks),
    }
    said = ", ".join(remark for remark, holds in remarks.items() if holds)
    arm = describe(_public(score.arm))
    return [
        score.table.table.entry + (f" ({arm})" if arm else ""),
        column.heading + direction,
        column.format(score.value) + (f" ({said})" if said else ""),
        f"{found[0]['examples']:,} ({column.split})",
        score.cell.text,
    ]


def _notes(model: Provenance) -> list[str]:
    """The study's remarks on its datasets, and on the protocol of each table that is quoted."""
    steps = model.results.outline.steps
    entries = {score.table.table.entry for score in model.scores()}
    entries |= {steps[one.manifest.key].entry for one in model.trainings}
    tables = (table for table in model.results.outline.tables if table.entry in entries)
    return _unique(f"{table.entry}: {note}" for table in tables for note in table.notes)


def _upstream(source: Source, stored: StoredSteps) -> Iterator[Manifest]:
    """The step behind an input, and those that prepared it, without any training."""
    if source.get("stage") in ("download", "preprocess") and (
        manifest := stored.manifest(Stored(source["stage"], source["key"]))
    ):
        yield manifest
        for role, parent in _made_from(manifest).items():
            if "tokenizer" not in role:  # It has a line of its own.
                yield from _upstream(parent, stored)


def _made_from(step: Manifest) -> dict[str, Source]:
    """Its inputs, but for the benchmarks' examples that decontamination drops."""
    return {role: source for role, source in step.inputs.items() if not role.startswith("set.")}


def _has_no_weight(training: Manifest, role: str) -> bool:
    weights = training.settings.get("corpus_weights") or ()
    unused = (f"corpus.{index}" for index, weight in enumerate(weights) if not weight)
    return role.removeprefix("megatron.") in unused


def _data(training: Manifest, stored: StoredSteps) -> Iterator[list[str]]:
    for role, source in training.inputs.items():
        if role in DECIDING_ROLES or source.get("stage") in ("pretrain", "finetune", "evaluate"):
            continue
        steps = list(_upstream(source, stored))
        inputs = [source, *(one for step in steps for one in _made_from(step).values())]
        origins = [_local(one) for one in inputs if "path" in one]
        origins += [_remote(step) for step in steps if not step.inputs]
        yield [
            _title(training),
            role.partition(".")[0].replace("_", " ")
            + " of weight 0, not trained on" * _has_no_weight(training, role)
            + (f": {_public(steps[0].name)}" if steps else ""),
            "; ".join(_unique(origins)) or "no longer stored",
            _size(steps[0].result) if steps else "",
        ]


def _local(source: Source) -> str:
    files = counted(len(source["files"]), "local file")
    return f"{Path(source['path']).name} ({files}, hash {source['digest']})"


def _remote(step: Manifest) -> str:
    settings = step.settings
    if "repo" in settings:
        subset = f" ({settings['subset']})" if settings.get("subset") else ""
        return f"hf://{settings['repo']}@{step.result['revision']}{subset}"
    if "url" in settings:
        return f"{_public(settings['url'])} (SHA-256 {settings['sha256']})"
    if step.kind == "python_docs":
        return f"the documentation of Python {step.packages['python']}"
    return str(_public(step.name))


def _size(result: dict[str, Any]) -> str:
    """What a preparing step says of its training split."""
    counts = result["train"] if isinstance(result.get("train"), dict) else result
    if isinstance(counts.get("rows"), dict):
        counts = {"rows": counts["rows"].get("train")}
    counts = counts | {"tokens in the vocabulary": counts.get("vocab_size")}
    units = ("documents", "tokens", "rows", "tasks", "instances", "tokens in the vocabulary")
    return ", ".join(f"{counts[unit]:,} {unit}" for unit in units if type(counts.get(unit)) is int)


def _compute(training: Training) -> list[str]:
    manifest = training.manifest
    _, tokens, seconds = next(own_work([manifest]))
    if not training.is_final:
        seconds *= training.tokens / tokens
    resources = Resources.model_construct(**manifest.resources)
    if resources.gpus:
        count, unit = resources.gpus * resources.nodes, "GPU"
    else:
        count, unit = (resources.threads or 1) * resources.num_ranks, "core"
    flops = training.tokens * manifest.measurements.get("model_flops_per_token", 0)
    versions = {"makelm": manifest.code["version"], **manifest.packages}
    return [
        _title(manifest) + ("" if training.is_final else ", up to a snapshot"),
        f"{training.tokens:,}",
        f"{flops:.2e}" if flops else "not counted",
        f"{format_duration(seconds)} ({format_count(seconds / 3600 * count)} {unit}-hours)",
        f"{counted(count, unit)}, {manifest.hardware.get('gpu') or manifest.hardware['cpu']}",
        manifest.measurements.get("precision", ""),
        ", ".join(f"{name} {version}" for name, version in versions.items()),
    ]


def _settings(training: Manifest) -> str:
    method = training.settings.get("method")
    used = {k: v for k, v in training.settings.items() if k not in _METHODS or k == method}
    return to_yaml(_public(used), width=100)


def _preparation(training: Manifest, stored: StoredSteps) -> dict[str, Any]:
    steps = (step for one in training.inputs.values() for step in _upstream(one, stored))
    return {
        f"{_public(step.name)} ({step.kind.replace('_', ' ')})": settings
        for step in steps
        if step.stage == "preprocess" and (settings := _public(step.settings))
    }


def _title(training: Manifest) -> str:
    return str(_public(training.name))


def _public(value: Any) -> Any:
    """Without what is unset, and with paths and URLs cut to what tells nothing of their owner."""
    if isinstance(value, dict):
        return {name: _public(one) for name, one in value.items() if one is not None}
    if isinstance(value, list):
        return [_public(one) for one in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("http://", "https://")):
        url = urlsplit(value)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    return re.sub(r"(?<![^\s=(+])~?/(?:[^/\s,(){}<>]+/)+(?=[^/\s])", "", value)


def _unique(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _table(headings: list[str], lines: Iterable[list[str]]) -> str:
    rows = [headings, ["---"] * len(headings), *(map(markdown_text, line) for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _bullets(texts: list[str]) -> list[str]:
    return ["\n".join(f"- {markdown_text(_public(text))}" for text in texts)] if texts else []


def _code(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
