"""A profile's `makelm.yaml`: where and with what each step runs."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from makelm.assets import assets_folder
from makelm.errors import UserError, suggest
from makelm.launch.container import Container
from makelm.launch.pjm.script import Pjm
from makelm.store.plan import Plan
from makelm.study.builder import Graph
from makelm.study.document import Address, Document, read_document
from makelm.study.parallelism import check_parallelism
from makelm.study.resources import Resources
from makelm.study.settings import OneOrMore, Settings, as_list
from makelm.study.steps import STAGES, Step
from makelm.study.validation import validate

SchedulerName = Literal["local", "slurm", "pjm", "other"]
HOST = "host"
_SNAKEMAKE_FILES = ("config.yaml", "profile.yaml")
# All that a step without a model takes from the profile.
_FOR_EVERY_STEP = {"threads", "memory", "time", "timeout", "partition", "account", "jobs"}


def _as_groups(value: Any) -> Any:
    if value == "auto":
        return []
    if value is None:
        return None
    if not isinstance(value, list) or not value:
        raise ValueError("write auto, a list of ids such as [0, 1], or groups: [[0, 1], [2, 3]]")
    return [as_list(group) for group in value]


class Login(Settings):
    image: str | None = None
    """The image for light steps, where this machine can't run `container.image`. With `host` they
    run in the Python that launches the study."""
    setup: OneOrMore[str] | None = None
    """Lines of shell for light steps, in place of the profile's `setup`."""


class ProfileSettings(Settings):
    container: Container | None = None
    """The image that every step runs in."""
    python: str | None = None
    """Without a container: the compute nodes' interpreter, with makelm installed. By default the
    one that launches the study."""
    setup: OneOrMore[str] = Field(default_factory=list)
    """Lines of Bash that run before each job, outside the container. A failing one ends the job."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for every job, inside the container too. Values are taken literally."""
    login: Login = Field(default_factory=Login)
    """What differs for light steps, which run where the study is launched."""
    gpu_groups: Annotated[list[list[str]] | None, BeforeValidator(_as_groups)] = None
    """This machine's cards by id, singly or in groups; or `auto` for all that are visible. A job
    stays within a group, unless it needs more than any has. `gpus` then defaults to the size of
    the smallest group, or to 1."""
    gpu_type: str | None = Field(default=None, pattern=r"^[\w.]+$")
    """Slurm's name for the kind of GPU, such as `a100`."""
    pjm: Pjm = Field(default_factory=Pjm)
    """Settings of a PJM site."""
    trials_per_job: PositiveInt | None = None
    """Trials that share one process. By default they are spread over the cores, up to 50 a job."""
    resources: dict[str, Resources] = Field(default_factory=dict)
    """By `default`, by stage, and by `stage.entry`; the more specific setting wins."""
    catalogue: dict[str, dict[str, Resources]] = Field(default_factory=dict)
    """What a model needs, by its name in the study and then by method; it overrides `resources`.
    A listed model can't be tuned by another method. `default` serves steps without a method."""

    @field_validator("env")
    @classmethod
    def _check_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"'{name}' is no variable name. Use letters, digits and _")
        return env

    @field_validator("gpu_groups")
    @classmethod
    def _check_cards(cls, groups: list[list[str]] | None) -> list[list[str]] | None:
        cards = [card for group in groups or [] for card in group]
        for card in cards:
            if not re.fullmatch(r"0|[1-9][0-9]*|(GPU|MIG)-[\w-]+", card):
                raise ValueError(f"'{card}' is no GPU id. `nvidia-smi -L` lists them")
            if cards.count(card) > 1:
                raise ValueError(f"card {card} is listed twice. Keep it in one group")
        if [] in (groups or []):
            raise ValueError("a group is empty. Remove it")
        return groups


@dataclass(frozen=True)
class Profile:
    settings: ProfileSettings
    document: Document | None = None
    snakemake: dict[str, Any] = field(default_factory=dict)
    """The folder's `config.yaml`."""

    @property
    def scheduler(self) -> SchedulerName:
        executor = self.snakemake.get("executor") or "local"
        if executor in ("local", "dryrun", "touch"):
            return "local"
        return "slurm" if executor == "slurm" else "pjm" if executor == "pjm" else "other"

    @property
    def names_clusters(self) -> bool:
        """Whether Snakemake's resources send jobs to other Slurm clusters than the local one."""
        given = [self.snakemake.get(key) for key in ("default-resources", "set-resources")]
        return bool(re.search(r"\b(slurm_)?clusters?['=]", str(given)))

    def pjm_for(self, resources: Resources) -> Pjm:
        own = {"rscgrp": resources.partition, "group": resources.account}
        try:
            changed = {name: value for name, value in own.items() if value}
            return Pjm.model_validate(self.settings.pjm.model_dump() | changed)
        except ValueError:
            message = "a 'partition' or 'account' may hold only letters, digits and _.:/@+=-"
            raise self.error(("resources",), message) from None

    def image_home(self, container: Container, *, is_new: bool = False) -> Path:
        """Where a relative image path starts: at the profile, at the project that holds its
        `profiles/`, or at the installation: the first that has the file. A new image goes
        with the profile, since an installation may be read-only or be replaced."""
        if not self.document:
            return assets_folder()
        folder, image = self.document.path.parent, Path(container.image)
        own = [folder, folder.parents[1]] if folder.parent.name == "profiles" else [folder]
        homes = own if is_new else [*own, assets_folder()]
        found = [home for home in homes if (home / image).exists()]
        found += [home for home in own if (home / image.parent).exists()]
        return found[0] if found else own[-1]

    def error(self, address: Address, message: str) -> UserError:
        return self.document.error(address, message) if self.document else UserError(message)

    def resources_for(self, step: Step) -> Resources:
        stage, distributed = step.kind.stage, step.kind.distributed
        merged = self._merge("default", stage, f"{stage}.{step.entry}")
        if not distributed:
            return Resources(**{name: merged[name] for name in merged.keys() & _FOR_EVERY_STEP})
        return self._finish(merged | self._catalogued(step))

    def resources_named(self, name: str) -> Resources:
        """The most that a step would get under one of the keys of `resources`."""
        merged = self._merge("default", stage := name.partition(".")[0], name)
        if stage == "preprocess":
            return Resources(**{key: merged[key] for key in merged.keys() & _FOR_EVERY_STEP})
        return self._finish(merged)

    def unused_resources(self, graph: Graph) -> list[str]:
        """Names of entries that this study lacks. A profile may serve several studies."""
        study = graph.study
        entries = {*study.pretrain, *study.finetune, *study.evaluate}
        return [
            name for name in self.settings.resources
            if "." in name and name.partition(".")[2] not in entries
        ]  # fmt: skip

    def _merge(self, *names: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        if (groups := self.settings.gpu_groups) is not None:
            merged["gpus"] = min(map(len, groups), default=1)
        for name in names:
            if name in self.settings.resources:
                merged |= self.settings.resources[name].model_dump(exclude_unset=True)
        return merged

    def _finish(self, merged: dict[str, Any]) -> Resources:
        if self.document and merged.get("deepspeed_config"):
            merged["deepspeed_config"] = str(self.document.resolve(merged["deepspeed_config"]))
        return Resources(**merged)

    def _catalogued(self, step: Step) -> dict[str, Any]:
        catalogue = self.settings.catalogue
        model = step.model if step.model in catalogue else step.model.partition("@")[0]
        if model not in catalogue:
            return {}
        methods, method = catalogue[model], step.settings.get("method")
        if method and method not in methods:
            raise self.error(
                ("catalogue", model),
                f"'{step.name}' tunes this model by '{method}', which is not listed here. Add what "
                f"it needs, or use another method. {suggest(method, methods.keys() - {'default'})}",
            )
        return methods.get(method or "default", Resources()).model_dump(exclude_unset=True)


def check_profile(plan: Plan, profile: Profile) -> None:
    """Refuse resources that a missing step can't run with, on any machine."""
    for step in plan.todo.values():
        if not step.kind.distributed:
            continue
        resources = profile.resources_for(step)
        if resources.nodes > 1 and profile.scheduler not in ("slurm", "pjm"):
            raise profile.error(
                ("resources",),
                f"'{step.name}' would get {resources.nodes} nodes, which takes Slurm or PJM. "
                "Set nodes: 1, or start from the profile slurm or fugaku.",
            )
        if resources.deepspeed_config and not Path(resources.deepspeed_config).is_file():
            raise profile.error(
                ("resources",),
                f"the deepspeed_config {resources.deepspeed_config} is missing. "
                "A relative path starts at the profile's folder.",
            )
        check_parallelism(step, resources, plan.graph.steps, plan.store.path)


def find_profile(name: str) -> Path:
    """A profile's folder, given as a path or by its name under `profiles/`."""
    homes = (Path("profiles"), assets_folder() / "profiles")
    for folder in (Path(name).expanduser(), *(home / name for home in homes)):
        if any((folder / file).is_file() for file in _SNAKEMAKE_FILES):
            return folder.resolve()
    known = {folder.name for home in homes for folder in home.glob("*/")}
    raise UserError(
        f"there is no profile '{name}', a folder with a config.yaml. {suggest(name, known)}"
    )


def read_profile(folder: Path | None, flags: dict[str, Any] | None = None) -> Profile:
    """`flags` are from Snakemake's command line, and override the folder's `config.yaml`."""
    snakemake = _snakemake_settings(folder) | (flags or {})
    for key in ("slurm-array-jobs", "groups", "immediate-submit"):
        if snakemake.get(key):
            cure = "Remove it; `trials_per_job` puts several trials in one job."
            raise UserError(f"makelm can't use Snakemake's '{key}'. {cure}")
    if folder is None or not (folder / "makelm.yaml").exists():
        return Profile(ProfileSettings(), None, snakemake)
    document = read_document(folder / "makelm.yaml")
    settings = validate(ProfileSettings, document.data, document, ())
    for name in settings.resources:
        if name != "default" and (stage := name.partition(".")[0]) not in STAGES:
            message = f"'{stage}' is no stage. {suggest(stage, ['default', *STAGES])}"
            raise document.error(("resources", name), message)
    if settings.container and settings.python:
        raise document.error(("python",), "an image brings its own Python. Remove one of the two.")
    if settings.login.image not in (None, HOST) and not settings.container:
        raise document.error(("login", "image"), "this needs a `container`, to name the runtime.")
    profile = Profile(settings, document, snakemake)
    if settings.gpu_groups is not None and profile.scheduler != "local":
        message = "the scheduler hands out the cards. Remove this, and set `gpus` in `resources`."
        raise document.error(("gpu_groups",), message)
    return profile


def _snakemake_settings(folder: Path | None) -> dict[str, Any]:
    for path in (folder / name for name in _SNAKEMAKE_FILES) if folder else ():
        if path.is_file():
            try:
                return dict(yaml.safe_load(path.read_bytes()) or {})
            except (yaml.YAMLError, TypeError, ValueError) as error:
                raise UserError(f"{path} holds no 'key: value' settings: {error}") from None
    return {}
