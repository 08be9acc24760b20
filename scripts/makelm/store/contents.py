"""A hash of all that a step can see of one input, whatever key or path that came by."""

import json
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import xxhash

from makelm.planning.model_checks import ADAPTER_CONFIG
from makelm.planning.model_files import (
    TUNED_PROMPTS,
    is_model_file_or_code,
    is_tokenizer_file,
    is_vocabulary,
)
from makelm.planning.steps import Local, digest_of
from makelm.store.builds import Build, Builds

Checksums = dict[str, str]

# All that loading a tokenizer takes from a model's config.
_TOKENIZER_FIELDS = ("model_type", "tokenizer_class", "transformers_version")


def files_read(stage: str, role: str, files: Checksums) -> Checksums:
    """Those of a model's or tokenizer's files that can change the output of a step."""
    is_read = is_model_file_or_code
    if role.endswith("tokenizer"):
        # Pretraining only saves chat templates with its model. An amendment does that anew,
        # though not for a VAE's two halves.
        keeps_templates = stage == "pretrain" and role != "tokenizer"
        is_read = is_tokenizer_file if keeps_templates else is_vocabulary
    # The record of tuned prompts is written with the weights, which stand for it.
    return {n: one for n, one in files.items() if is_read(n) and not n.endswith(TUNED_PROMPTS)}


def local_content(stage: str, role: str, source: Local) -> str:
    if source.listing not in ("model", "tokenizer"):
        return source.digest
    files = files_read(stage, role, dict(zip(source.files, source.checksums, strict=True)))
    if role.endswith("tokenizer"):
        return _tokenizer_content(Path(source.root), files)
    return digest_of(files)


def stored_content(
    stage: str, role: str, parent: Build, subpath: str, builds: Builds
) -> str | None:
    """None if it lies behind a link to a step that is gone."""
    while link := _link(parent, subpath):
        if (target := builds.of_input(link[0])) is None:
            return None
        parent, subpath = target, link[1]
    manifest = parent.manifest
    files = {
        str(PurePath(name).relative_to(subpath)): listed["checksum"]
        for name, listed in manifest.outputs.items()
        if f"{name}/".startswith(f"{subpath}/") or not subpath
    }
    if role.endswith("tokenizer") and manifest.status == "ok":
        return _tokenizer_content(parent.folder / subpath, files_read(stage, role, files))
    result = dict(manifest.result)
    if subpath and manifest.stage in ("pretrain", "finetune"):
        result.pop("scores", None)  # What starts from a model doesn't depend on how it was scored.
    # An adapter's config names the place of the model beneath it. The run stands for both.
    others = {name: one for name, one in files.items() if PurePath(name).name != ADAPTER_CONFIG}
    return digest_of([others, result, manifest.run if others != files else None])


def possible_subpaths(parent: Build, builds: Builds) -> list[str]:
    """Every part of a step's folder that another may have had as an input."""
    manifest = parent.manifest
    paths = (PurePath(name) for name in manifest.outputs)
    parts = {"", *(str(part) for path in paths for part in (path, *path.parents[:-1]))}
    for name in (*manifest.result.get("chosen", ()), "model"):
        if (link := _link(parent, name)) and (target := builds.of_input(link[0])):
            prefix = "" if link[1] else f"{name}/"
            inner = (part for part in possible_subpaths(target, builds) if part.startswith(link[1]))
            parts |= {f"{prefix}{part}".rstrip("/") for part in inner}
    return sorted(parts)


def _link(parent: Build, subpath: str) -> tuple[dict[str, Any], str] | None:
    """The input, and the part of it, to which `subpath` leads. Told from the manifest, since a
    retired step's links lead nowhere."""
    manifest, (first, _, rest) = parent.manifest, subpath.partition("/")
    if manifest.kind == "select" and (key := manifest.result["chosen"].get(first)):
        return next(one for one in manifest.inputs.values() if one["key"] == key), rest
    if first == "model" and "tuning" in manifest.inputs:
        return manifest.inputs["tuning"], subpath
    return None


def _tokenizer_content(folder: Path, files: Checksums) -> str:
    seen: dict[str, Any] = dict(files)
    with suppress(OSError, ValueError, AttributeError):
        text = (folder / "config.json").read_bytes()
        if xxhash.xxh3_128_hexdigest(text) == files.get("config.json"):
            config = json.loads(text)
            seen["config.json"] = [config.get(name) for name in _TOKENIZER_FIELDS]
    return digest_of(seen)
