"""A dataset as token ids: shards made from its text, or a Megatron pair that is used in place."""

import os
import re
from pathlib import Path
from typing import Any

from makelm.config.datasets import Dataset
from makelm.config.document import Address
from makelm.errors import UserError
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config
from makelm.planning.pretraining import add_dataset_shards
from makelm.planning.sources import by_suffix, dataset_place, existing_path, find_dataset
from makelm.planning.steps import Input, Local, StepType

CHECK_MEGATRON = StepType(
    "megatron_check", "preprocess", 1, "makelm.data.token_ids:check_pair", "check_megatron"
)
_ENDS = ("bin", "idx")


def add_token_ids(
    builder: Builder,
    config: Config[Any],
    field: Address,
    name: str,
    tokenizer: Input,
    role: str,
    **settings: Any,
) -> dict[str, Input]:
    """The input `role`: the shards, made with `settings`, or the check of `megatron.<role>`."""
    dataset = find_dataset(builder, config, field, name)
    if dataset.megatron is None:
        return {role: add_dataset_shards(builder, config, field, name, tokenizer, **settings)}
    if ("megatron", name) not in builder.memo:
        builder.memo["megatron", name] = _pair(builder, name, dataset)
    pair = builder.memo["megatron", name]
    check = builder.add(CHECK_MEGATRON, name, {}, {"pair": pair, "tokenizer": tokenizer})
    return {role: check.output(), f"megatron.{role}": pair}


def _pair(builder: Builder, name: str, dataset: Dataset) -> Local:
    for setting in (*dataset.reading(), "filters", "deduplicate"):
        if getattr(dataset, setting) != Dataset.model_fields[setting].get_default():
            place = dataset_place(builder, name, setting)
            raise UserError(f"{place}: Megatron data is used as it is. Remove '{setting}'.")
    place = dataset_place(builder, name, "megatron")
    prefix = re.sub(r"\.(bin|idx)$", "", str(dataset.megatron))
    try:
        written = builder.document.resolve(prefix)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    if os.path.exists(written) and not any(Path(f"{written}.{end}").exists() for end in _ENDS):  # noqa: PTH110
        pairs = sorted(written.glob("*.idx"))
        hint = (
            f"Name one, as in '{Path(prefix, pairs[0].stem)}'" if pairs else "For text use 'path'"
        )
        raise UserError(f"{place}: '{prefix}' is not the prefix of a .bin/.idx pair. {hint}.")
    files = [existing_path(builder, f"{prefix}.{suffix}", place) for suffix in _ENDS]
    try:
        return builder.content.local(files[0].parent, files, by_suffix)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
