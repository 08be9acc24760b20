"""Files of examples that were misread."""

import re
from collections.abc import Iterator
from pathlib import Path

from makelm.planning.label_names import marks_unlabelled_rows, spells_collection
from makelm.planning.steps import Local, Step
from makelm.store.corrections import Correction
from makelm.store.manifest import Manifest
from makelm.store.store import Store

_HEAD_BYTES = 4 << 20
_TITLE_LINES = 20


def _inferred_labels(manifest: Manifest) -> list[str]:
    custom = manifest.settings.get("custom")
    return list(manifest.result["labels"] or ()) if custom and not custom["labels"] else []


def _files(step: Step, store: Store) -> Iterator[Path]:
    for source in step.inputs.values():
        if isinstance(source, Local):
            yield from (Path(source.root, name) for name in source.files)
        else:
            yield from store.path(source).rglob("*.csv")


def _may_have_split_cell(path: Path) -> bool:
    """Whether a quote stays open at a line's end in CSV whose lines all have as many cells."""
    with path.open("rb") as file:
        head, is_whole = file.read(_HEAD_BYTES), not file.read(1)
    head = head.replace(b"\0", b"")  # As good as decoding UTF-16, for these few characters.
    if re.match(rb'PAR1|[\s\xef\xbb\xbf\xfe\xff]*(\[\s*)?\{\s*"', head):
        return False
    lines = [line for line in head.splitlines()[: None if is_whole else -1] if line.strip(b" ,;|")]
    opened = (number for number, line in enumerate(lines) if line.count(b'"') % 2)
    start = next(opened, len(lines) if is_whole else _TITLE_LINES)
    widths = ({line.count(delimiter) for line in lines[start:]} for delimiter in b",;|")
    return any(len(found) == 1 and 0 not in found for found in widths)


CORRECTIONS = [
    Correction(
        "csv-cell-split",
        ("task", "sft_rows"),
        "a quoted CSV cell with a line break was cut into rows",
        lambda step, _, store: any(map(_may_have_split_cell, _files(step, store))),
        certain=False,
    ),
    Correction(
        "unlabelled-rows-as-class",
        ("task",),
        "a negative label, which looks like the mark of rows without one, became a class",
        lambda _, manifest, __: marks_unlabelled_rows(_inferred_labels(manifest)),
    ),
    Correction(
        "lists-as-classes",
        ("task",),
        "lists or objects in the label column became names of classes",
        lambda _, manifest, __: any(map(spells_collection, _inferred_labels(manifest))),
    ),
]
