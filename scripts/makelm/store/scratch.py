"""Chooses the saved work that a step continues, and knows which corrections its code had."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from makelm.files import read_json, write_json
from makelm.planning.content import ContentCache
from makelm.planning.model_files import LISTINGS, is_template, was_always_hashed
from makelm.planning.steps import Local, Step, Stored, digest_of, key_of
from makelm.store import unusable as marks
from makelm.store.corrections import corrections_of, missed_correction
from makelm.store.manifest import Manifest
from makelm.store.store import SCRATCH, Store


@dataclass(frozen=True)
class Scratch:
    folder: Path
    corrections: list[str]
    """Those that all the code had which has worked in it."""


class _NotKnownYet(dict[str, Any]):
    """What a step has only once it is done."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise LookupError

    __getitem__ = __contains__ = __iter__ = __len__ = get = keys = values = items = _refuse


def open_scratch(store: Store, step: Step, inputs: dict[str, dict[str, Any]], name: str) -> Scratch:
    """`name` stands for the inputs: work saved from other ones must not be continued.

    Work saved by code that lacked a correction is continued, unless that is known to affect it.
    """
    names = [correction.name for correction in corrections_of(step.kind.name)]
    root = store.folder(step.output()) / SCRATCH
    own = root / (f"{name}-{digest_of(names)}" if names else name)
    if not own.exists():
        for folder in sorted(root.glob(f"{name}*/")):
            record = folder.with_suffix(".json")
            had = [one for one in names if record.exists() and one in read_json(record)]
            if any(folder.iterdir()) and not _is_known_wrong(store, step, inputs, had):
                return Scratch(folder, had)
        if names:
            write_json(own.with_suffix(".json"), names)
        own.mkdir(parents=True, exist_ok=True)
    return Scratch(own, names)


def _is_known_wrong(
    store: Store, step: Step, inputs: dict[str, dict[str, Any]], had: list[str]
) -> bool:
    """If it takes the outcome to tell, the finished step is held against the corrections."""
    kind, unknown = step.kind, _NotKnownYet()
    unfinished = Manifest(
        step.key, kind.stage, kind.name, kind.version, step.name, step.settings,
        step.keyed_settings, inputs, unknown, unknown, "", unknown, unknown, unknown, unknown, "",
        0.0, unknown, corrections=had,
    )  # fmt: skip
    try:
        return missed_correction(step, unfinished, store) is not None
    except (LookupError, OSError):
        return False


def adopt_checkpoints(store: Store, step: Step, name: str, content: ContentCache) -> None:
    """Bring over, as `name`, what release 0.1.0 saved under another key for the same step.

    It hashed other files of a model's or tokenizer's folder: stray ones too, and no chat template.
    Finished steps need none of this, since they are found as twins.
    """
    folder = store.folder(step.output())
    if any(folder.glob(f"{SCRATCH}/*/")) or marks.read_mark(folder, marks.REDO):
        return
    identities, digests = {}, {}
    for role, source in step.inputs.items():
        if isinstance(source, Local):
            identities[role] = digests[role] = _former_digest(source, content)
        elif parent := store.manifest(source):
            identities[role] = f"{parent.run[0]}/{source.subpath}"
            digests[role] = parent.digest
    former = Stored(step.kind.stage, key_of(step.kind, step.keyed_settings, identities))
    saved = store.folder(former) / SCRATCH / digest_of(digests)
    if former.key != step.key and saved.is_dir():
        (folder / SCRATCH).mkdir(parents=True, exist_ok=True)
        saved.rename(folder / SCRATCH / name)


def _former_digest(source: Local, content: ContentCache) -> str:
    unhashed = (name for name in source.files if not was_always_hashed(source.listing, name))
    # A template doesn't shape pretraining. Of any other file, nothing tells what it was then.
    if source.listing not in LISTINGS or not all(map(is_template, unhashed)):
        return source.digest
    root = Path(source.root)
    folders = dict.fromkeys((root / name).parent for name in source.files)
    files = [
        path
        for folder in folders
        for path in sorted(folder.iterdir())
        if path.is_file()
        and path.name[0] != "."
        and was_always_hashed(source.listing, str(path.relative_to(root)))
    ]
    return content.local(root, files).digest
