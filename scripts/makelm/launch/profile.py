"""A profile's `makelm.yaml`: where and with what each step runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from makelm.assets import assets_folder
from makelm.errors import UserError, suggest
from makelm.study.builder import Graph
from makelm.study.document import Document, read_document
from makelm.study.resources import Resources
from makelm.study.settings import Settings
from makelm.study.steps import STAGES, Step
from makelm.study.validation import validate


class ProfileSettings(Settings):
    trials_per_job: PositiveInt | None = None
    """Trials that share one process. By default they are spread over the cores, up to 50 a job."""
    resources: dict[str, Resources] = Field(default_factory=dict)
    """By `default`, by stage, and by `stage.entry`; the more specific setting wins."""


@dataclass(frozen=True)
class Profile:
    settings: ProfileSettings
    document: Document | None = None

    def resources_for(self, step: Step) -> Resources:
        stage = step.kind.stage
        merged: dict[str, Any] = {}
        for name in ("default", stage, f"{stage}.{step.entry}"):
            if name in self.settings.resources:
                merged |= self.settings.resources[name].model_dump(exclude_unset=True)
        return Resources(**merged)

    def unused_resources(self, graph: Graph) -> list[str]:
        """Names of entries that this study lacks. A profile may serve several studies."""
        study = graph.study
        entries = {*study.pretrain, *study.finetune, *study.evaluate}
        return [
            name for name in self.settings.resources
            if "." in name and name.partition(".")[2] not in entries
        ]  # fmt: skip


def find_profile(name: str) -> Path:
    """A profile's folder, given as a path or by its name under `profiles/`."""
    homes = (Path("profiles"), assets_folder() / "profiles")
    for folder in (Path(name).expanduser(), *(home / name for home in homes)):
        if (folder / "config.yaml").is_file() or (folder / "profile.yaml").is_file():
            return folder.resolve()
    known = {folder.name for home in homes for folder in home.glob("*/")}
    raise UserError(
        f"there is no profile '{name}', a folder with a config.yaml. {suggest(name, known)}"
    )


def read_profile(folder: Path | None) -> Profile:
    if folder is None or not (folder / "makelm.yaml").exists():
        return Profile(ProfileSettings())
    document = read_document(folder / "makelm.yaml")
    settings = validate(ProfileSettings, document.data, document, ())
    for name in settings.resources:
        if name != "default" and (stage := name.partition(".")[0]) not in STAGES:
            message = f"'{stage}' is no stage. {suggest(stage, ['default', *STAGES])}"
            raise document.error(("resources", name), message)
    return Profile(settings, document)
