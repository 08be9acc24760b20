"""Writes `results/study.yaml`: the study with every revision and checksum pinned."""

import os

from makelm.store.lock_file import read_pins
from makelm.store.published import results_folder
from makelm.store.store import Store
from makelm.study.builder import Outline
from makelm.study.pins import revision_field
from makelm.study.steps import Stored
from makelm.study.yaml_writing import to_yaml

_HEADER = """\
# The study behind these results. To reproduce them: makelm run study.yaml --workdir EMPTY_FOLDER
# Its relative paths start at pins.base, so this file can be copied anywhere.
"""


def pinned_study(outline: Outline, store: Store) -> str:
    data, pins = outline.source.data, dict(outline.source.data["pins"])
    # The second way to the data holds once the whole project has moved.
    pins["base"] = [pins["base"], os.path.relpath(pins["base"], results_folder(store.workdir))]
    pins["revisions"] = _revisions(outline, store)
    study = {**data, "pins": {name: value for name, value in pins.items() if value}}
    return f"{_HEADER}{_set_up(outline, store)}{to_yaml(study, width=100)}"


def _revisions(outline: Outline, store: Store) -> dict[str, str]:
    """What was really fetched. The lock speaks only for a download that is no longer stored."""
    locked, revisions = read_pins(store.workdir), {}
    for key, source in outline.source.hub_steps.items():
        if manifest := store.manifest(Stored("download", key)):
            revisions[source] = manifest.result[revision_field(source)]
        elif source in locked:
            revisions.setdefault(source, locked[source])
    return dict(sorted(revisions.items()))


def _set_up(outline: Outline, store: Store) -> str:
    """Comments on what else the same numbers depend on."""
    lines: dict[str, None] = {}
    for key, step in outline.steps.items():
        if step.stage in ("pretrain", "finetune") and (
            manifest := store.manifest(Stored(step.stage, key))
        ):
            device = manifest.hardware.get("gpu") or manifest.hardware["cpu"]
            packages = ", ".join(
                f"{name} {version}"
                for name, version in manifest.packages.items()
                if name in ("python", "torch", "transformers")
            )
            threads = manifest.resources.get("threads", 1)
            lines[f"{step.entry}: {device}, threads: {threads}, {packages}"] = None
            if manifest.settings.get("hours"):
                lines[f"{step.entry}: its budget is in hours, so no two runs agree exactly"] = None
    return "".join(f"# {line}\n" for line in lines)
