"""One view of planned and stored steps, so that the same arithmetic serves both."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from makelm.planning.step_types import step_type_named
from makelm.planning.steps import Local, Step, StepType, Stored
from makelm.store.manifest import Manifest
from makelm.store.plan import Plan
from makelm.store.reasons import finished_steps

NOT_FETCHED = "is not downloaded yet"

Source = str | Path
"""A step's key, or the place of local files."""


class Unknown(Exception):
    """No estimate is possible. The message says what it waits for."""


UNUSABLE = (Unknown, KeyError)
"""What a finished step may raise: another release may have recorded other things."""


@dataclass(frozen=True)
class Node:
    key: str
    kind: str
    stage: str
    name: str
    settings: dict[str, Any]
    keyed_settings: dict[str, Any]
    inputs: dict[str, Source]
    manifest: Manifest | None = None
    folder: Path = Path()
    local: dict[str, Local] = field(default_factory=dict)
    twin: "Node | None" = None
    """A finished step on the same data, with a model of the same size."""

    @property
    def type(self) -> StepType:
        return step_type_named(self.kind)

    @property
    def result(self) -> dict[str, Any]:
        return self.manifest.result if self.manifest else {}

    @property
    def started(self) -> str:
        return self.manifest.started if self.manifest else ""

    @property
    def output_bytes(self) -> int:
        outputs = self.manifest.outputs if self.manifest else {}
        return sum(output["bytes"] for output in outputs.values())


class Nodes:
    """The plan's steps, and the finished steps of every study in the workdir."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._nodes = {
            manifest.key: self._of_manifest(manifest)
            for manifest in finished_steps(plan.store, plan.manifests)
        }
        # Where several steps stand for one run, the one that this study uses speaks for it.
        nodes = sorted(self._nodes.values(), key=lambda node: node.key in plan.manifests)
        runs = {node.manifest.run: node for node in nodes if node.manifest}
        self.finished = sorted(runs.values(), key=lambda node: node.started, reverse=True)
        """Each run once, newest first."""

    def __getitem__(self, key: Source) -> Node:
        key = str(key)
        if key not in self._nodes:
            if key not in self._plan.graph.steps:
                raise Unknown("an input is no longer stored")
            self._nodes[key] = self.planned(self._plan.graph.steps[key])
        return self._nodes[key]

    def planned(self, step: Step) -> Node:
        inputs: dict[str, Source] = {
            role: source.key if isinstance(source, Stored) else Path(source.root)
            for role, source in step.inputs.items()
        }
        local = {role: source for role, source in step.inputs.items() if isinstance(source, Local)}
        return Node(
            step.key, step.kind.name, step.kind.stage, step.name, step.settings,
            step.keyed_settings, inputs, local=local,
        )  # fmt: skip

    def files_of(self, source: Source) -> Path:
        """The folder of a local input or of a download."""
        if isinstance(source, Path):
            return source
        node = self[source]
        if node.manifest is None:
            raise Unknown(f"{node.name} {NOT_FETCHED}")
        return node.folder / "files"

    def _of_manifest(self, manifest: Manifest) -> Node:
        inputs = {
            role: source.get("key") or Path(source["path"])
            for role, source in manifest.inputs.items()
        }
        return Node(
            manifest.key, manifest.kind, manifest.stage, manifest.name, manifest.settings,
            manifest.keyed_settings, inputs, manifest,
            self._plan.store.root / manifest.stage / manifest.key,
        )  # fmt: skip
