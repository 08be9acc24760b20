"""Tells VAEs from other models while planning, and finds their halves."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from makelm.study.builder import Builder
from makelm.study.document import Address
from makelm.study.fan_out import Cell
from makelm.study.runs import Model
from makelm.study.sources import find_models
from makelm.study.steps import Input, Local, Stored
from makelm.study.vae_checks import LATENT_FILE


def remember_vae(builder: Builder, model: Model) -> None:
    builder.memo["vae", model.source] = True


def is_vae(builder: Builder, model: Model) -> bool:
    if isinstance(model.source, Local):
        return LATENT_FILE in model.source.files
    return ("vae", model.source) in builder.memo


def half_of(builder: Builder, cell: Cell[Any], field: Address, vae: Model, half: str) -> Input:
    """The folder `encoder` or `decoder` of a VAE, which is an ordinary model."""
    if isinstance(vae.source, Stored):
        return replace(vae.source, subpath=f"{vae.source.subpath}/{half}")
    assert vae.source
    (model,) = find_models(builder, cell, field, str(Path(vae.source.root, half).absolute()))
    assert model.source
    return model.source
