"""Hands a dataset's `encoding` to a step that reads examples."""

import codecs
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from makelm.planning.builder import Builder
from makelm.planning.steps import Input, Local, Requirement, StepType, Stored

_NAME_THEIR_OWN = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"PAR1")


def add_reading(
    builder: Builder,
    kind: StepType,
    name: str,
    settings: dict[str, Any],
    inputs: Mapping[str, Input],
    encoding: str | None,
    requirements: tuple[Requirement, ...] = (),
) -> Stored:
    """`encoding` enters the key only if the text would be another without it."""
    named = {"encoding": encoding} if encoding else {}
    is_keyed = encoding and any(_changes_text(builder, one, encoding) for one in inputs.values())
    keyed = settings | named if is_keyed else settings
    step = builder.add(kind, name, keyed, inputs, requirements=requirements)
    builder.steps[step.key] = replace(step, settings=step.settings | named)
    return step.output()


def _changes_text(builder: Builder, source: Input, encoding: str) -> bool:
    try:
        codec = codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        return True  # The step refuses it.
    if not isinstance(source, Local):
        # A download can't be looked at yet. The hub's come as Parquet.
        return codec != "utf-8" and builder.steps[source.key].kind.name == "url"
    request = ("changes text", source.digest, codec)
    if request not in builder.memo:
        paths = [Path(source.root, name) for name in source.files]
        builder.memo[request] = not all(_is_read_so_anyway(path, codec) for path in paths)
    return bool(builder.memo[request])


def _is_read_so_anyway(path: Path, codec: str) -> bool:
    """This decides keys, so it is a fixed rule and not a detector, whose answers may change."""
    with path.open("rb") as file:
        if file.read(4).startswith(_NAME_THEIR_OWN):
            return True
    for assumed in ("utf-8", "cp1252"):
        with suppress(UnicodeError, LookupError):
            return _digest(path, assumed) == _digest(path, codec, "replace")
    return False


def _digest(path: Path, codec: str, errors: str = "strict") -> int:
    with path.open(encoding=codec, errors=errors) as text:
        return hash(tuple(map(hash, iter(partial(text.read, 1 << 20), ""))))
