"""A dataset as token ids: shards made from its text, or a Megatron pair that is used in place."""

import re
from typing import Any

from makelm.errors import UserError
from makelm.study.builder import Builder
from makelm.study.datasets import Dataset
from makelm.study.document import Address
from makelm.study.fan_out import Cell
from makelm.study.pretraining import add_dataset_shards
from makelm.study.sources import by_suffix, dataset_place, existing_path, find_dataset
from makelm.study.steps import Input, Kind, Local

CHECK_MEGATRON = Kind(
    "megatron_check", "preprocess", 1, "makelm.data.token_ids:check_pair", "check_megatron"
)


def add_token_ids(
    builder: Builder,
    cell: Cell[Any],
    field: Address,
    name: str,
    tokenizer: Input,
    role: str,
    **settings: Any,
) -> dict[str, Input]:
    """The input `role`: the shards, made with `settings`, or the check of `megatron.<role>`."""
    dataset = find_dataset(builder, cell, field, name)
    if dataset.megatron is None:
        return {role: add_dataset_shards(builder, cell, field, name, tokenizer, **settings)}
    if ("megatron", name) not in builder.memo:
        builder.memo["megatron", name] = _pair(builder, name, dataset)
    pair = builder.memo["megatron", name]
    check = builder.add(CHECK_MEGATRON, name, {}, {"pair": pair, "tokenizer": tokenizer})
    return {role: check.output(), f"megatron.{role}": pair}


def _pair(builder: Builder, name: str, dataset: Dataset) -> Local:
    for setting in (*dataset.reading(), "deduplicate"):
        if getattr(dataset, setting) != Dataset.model_fields[setting].get_default():
            place = dataset_place(builder, name, setting)
            raise UserError(f"{place}: Megatron data is used as it is. Remove '{setting}'.")
    place = dataset_place(builder, name, "megatron")
    prefix = re.sub(r"\.(bin|idx)$", "", str(dataset.megatron))
    files = [existing_path(builder, f"{prefix}.{suffix}", place) for suffix in ("bin", "idx")]
    try:
        return builder.content.local(files[0].parent, files, by_suffix)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
