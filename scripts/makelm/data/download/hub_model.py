"""Downloads models and tokenizers from the hub: what `transformers` needs, and no code unasked."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache

from makelm.data.download.hub import HubUnreachable, hub_errors, pinned_commit
from makelm.errors import UserError
from makelm.files import read_json
from makelm.store.context import StepContext

_VOCABULARIES = ("tokenizer.json", "vocab*.txt", "vocab*.json", "*.model", "*.spm", "tekken.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "entity_vocab.json",
    "config.json",
)
# In the order in which `transformers` looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

Fetch = Callable[[str], Path]


def download_model(context: StepContext) -> dict[str, Any]:
    if not context.settings.get("with_code"):
        return _download(context, model_files)
    return _download(context, partial(model_files, with_code=True)) | {"with_code": True}


def download_tokenizer(context: StepContext) -> dict[str, Any]:
    return _download(context, lambda repo, listing, _: _tokenizer_files(repo, listing))


def locate_tokenizer(name: str) -> Path:
    """The folder of a tokenizer given as a folder, `hf://namespace/name[@revision]` or bare id."""
    if not name.startswith("hf://") and (folder := Path(name).expanduser()).is_dir():
        return folder
    match = re.fullmatch(r"(?:hf://)?(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?", name)
    if not match or Path(name).is_file():
        raise UserError(
            f"the tokenizer '{name}' is not a folder. Name the folder that holds tokenizer.json, "
            "or a hub model as hf://namespace/name."
        )
    repo, revision = match.groups()
    try:
        with hub_errors("model", repo, revision):
            info = HfApi().model_info(repo, revision=revision)
            names = _tokenizer_files(repo, [file.rfilename for file in info.siblings or ()])
            paths = [hf_hub_download(repo, file, revision=revision) for file in names]
            return Path(paths[0]).parent
    except HubUnreachable:
        for file in ("tokenizer.json", "vocab.txt", "merges.txt", "spiece.model"):
            if isinstance(cached := try_to_load_from_cache(repo, file, revision=revision), str):
                return Path(cached).parent
        raise


def locate_model(name: str, with_code: bool = False) -> Path:
    """The folder of `hf://namespace/name[@revision]` in the hub client's own cache."""
    repo, _, revision = name.removeprefix("hf://").partition("@")

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(repo, file, revision=revision or None))

    with hub_errors("model", repo, revision or None):
        info = HfApi().model_info(repo, revision=revision or None)
        names = model_files(
            repo, [file.rfilename for file in info.siblings or ()], fetch, with_code
        )
        paths = [fetch(file) for file in names]
    return paths[0].parent


def _download(
    context: StepContext, choose: Callable[[str, Sequence[str], Fetch], list[str]]
) -> dict[str, Any]:
    repo, commit = context.settings["repo"], pinned_commit(context, "model")

    def fetch(name: str) -> Path:
        # The client keeps its own records beside the files, so they land in scratch first.
        return Path(
            hf_hub_download(repo, name, revision=commit, local_dir=context.scratch / commit)
        )

    with hub_errors("model", repo, commit):
        listing = [
            file.rfilename for file in HfApi().model_info(repo, revision=commit).siblings or ()
        ]
        paths = [fetch(name) for name in choose(repo, listing, fetch)]
    for path in paths:
        path.replace(context.folder / path.name)
    return {"repo": repo, "revision": commit}


def _matching(listing: Sequence[str], patterns: Sequence[str]) -> list[str]:
    top_level = (name for name in listing if "/" not in name)
    return sorted(name for name in top_level if any(fnmatch(name, p) for p in patterns))


def _tokenizer_files(repo: str, listing: Sequence[str]) -> list[str]:
    # Byte-level tokenizers, such as ByT5's, have a configuration but no vocabulary.
    if not _matching(listing, (*_VOCABULARIES, "tokenizer_config.json")):
        raise UserError(f"the model '{repo}' has no tokenizer files. Name one that has.")
    return _matching(listing, _TOKENIZER_FILES)


def model_files(
    repo: str, listing: Sequence[str], fetch: Fetch, with_code: bool = False
) -> list[str]:
    weights = next((name for name in _WEIGHTS if name in listing), None)
    if weights is None or "config.json" not in listing:
        lacking = "config.json" if weights else "PyTorch weights (safetensors or pytorch_model.bin)"
        raise UserError(f"the model '{repo}' has no {lacking}. Name one that transformers loads.")
    shards: list[str] = []
    if weights.endswith(".index.json"):
        shards = sorted(set(read_json(fetch(weights))["weight_map"].values()))
        usable = _matching(listing, ("*.safetensors", "*.bin"))
        if absent := [name for name in shards if name not in usable]:
            raise UserError(
                f"the model '{repo}' lacks the weights {absent[0]}, which its {weights} lists. "
                "Name another revision."
            )
    others = (*_TOKENIZER_FILES, "generation_config.json", *(["*.py"] if with_code else []))
    return [*_matching(listing, others), weights, *shards]
