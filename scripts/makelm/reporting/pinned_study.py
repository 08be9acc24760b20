"""Writes `results/study.yaml`: the study with every revision and checksum pinned."""

import os
import re
from typing import Any

import yaml

from makelm.store.lock_file import read_pins
from makelm.store.published import results_folder
from makelm.store.store import Store
from makelm.study.builder import Outline
from makelm.study.pins import revision_field
from makelm.study.steps import Stored

_HEADER = """\
# The study behind these results. To reproduce them: makelm run study.yaml --workdir EMPTY_FOLDER
# Its relative paths start at pins.base, so this file can be copied anywhere.
"""
# PyYAML leaves text such as 1e5 bare, which YAML 1.2 reads as a number.
_LIKE_A_NUMBER = re.compile(r"[-+.\d][-+.\d_eE]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _LIKE_A_NUMBER.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_items(self, items: list[Any]) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def pinned_study(outline: Outline, store: Store) -> str:
    data, pins = outline.source.data, dict(outline.source.data["pins"])
    # The second way to the data holds once the whole project has moved.
    pins["base"] = [pins["base"], os.path.relpath(pins["base"], results_folder(store.workdir))]
    pins["revisions"] = _revisions(outline, store)
    study = {**data, "pins": {name: value for name, value in pins.items() if value}}
    text = yaml.dump(study, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    return f"{_HEADER}{_set_up(outline, store)}{text}"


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
