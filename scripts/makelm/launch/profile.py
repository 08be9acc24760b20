"""A profile's `makelm.yaml`: where and with what each step runs."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from makelm.assets import assets_folder
from makelm.config.document import Address, Document, read_document
from makelm.config.resources import Resources
from makelm.config.settings import OneOrMore, Settings, as_list
from makelm.config.validation import validate
from makelm.errors import UserError, suggest
from makelm.launch.containers.runtime import Container
from makelm.launch.schedulers.pjm import Pjm
from makelm.launch.schedulers.slurm import Request, Slurm
from makelm.planning.graph import Graph
from makelm.planning.parallelism import check_parallelism
from makelm.planning.steps import STAGES, Step
from makelm.store.plan import Plan

SchedulerName = Literal["local", "slurm", "pjm", "other"]
HOST = "host"
_SNAKEMAKE_FILES = ("config.yaml", "profile.yaml")
# The resources that also apply to steps without a model.
_FOR_EVERY_STEP = {
    "threads", "memory", "memory_per_rank", "time", "timeout", "partition", "account", "jobs",
}  # fmt: skip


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
    """This machine's GPUs by id, singly or in groups; or `auto` for all that are visible. A job
    stays within a group, unless it needs more than any has. `gpus` then defaults to the size of
    the smallest group, or to 1."""
    gpu_type: str | None = Field(default=None, pattern=r"^\w[\w.+-]*$")
    """Slurm's name for the kind of GPU, such as `a100` or `v100-32`."""
    slurm: Slurm = Field(default_factory=Slurm)
    """Settings of a Slurm site."""
    pjm: Pjm = Field(default_factory=Pjm)
    """Settings of a PJM site."""
    trials_per_job: PositiveInt | None = None
    """Trials that share one process. By default they are spread over the cores, up to 50 a job."""
    jobs_per_gpu: PositiveInt = 1
    """Jobs of fine-tuning or evaluation that share one of this machine's GPUs. `resources` can
    set it for a stage or an entry, and for pretraining."""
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
                raise ValueError(f"'{name}' is not a variable name. Use letters, digits and _")
        return env

    @field_validator("gpu_groups")
    @classmethod
    def _check_gpus(cls, groups: list[list[str]] | None) -> list[list[str]] | None:
        gpus = [gpu for group in groups or [] for gpu in group]
        for gpu in gpus:
            if not re.fullmatch(r"0|[1-9][0-9]*|(GPU|MIG)-[\w-]+", gpu):
                raise ValueError(f"'{gpu}' is not a GPU id. `nvidia-smi -L` lists them")
            if gpus.count(gpu) > 1:
                raise ValueError(f"GPU {gpu} is listed twice. Keep it in one group")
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

    def slurm_request(self, resources: Resources) -> Request:
        return Request.of(resources, self.settings.gpu_type, self.settings.slurm.omit)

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
            return self._without_model(merged)
        return self._finish(_override(merged, self._catalogued(step)))

    def resources_named(self, name: str) -> Resources:
        """The most that a step would get under one of the keys of `resources`."""
        merged = self._merge("default", stage := name.partition(".")[0], name)
        if stage == "preprocess":
            return self._without_model(merged)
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
        if not {"finetune", "evaluate"}.isdisjoint(names):
            merged["jobs_per_gpu"] = self.settings.jobs_per_gpu
        for name in names:
            if name in self.settings.resources:
                given = self.settings.resources[name].model_dump(exclude_unset=True)
                merged = _override(merged, given)
        return merged

    def _without_model(self, merged: dict[str, Any]) -> Resources:
        return self._finish({name: merged[name] for name in merged.keys() & _FOR_EVERY_STEP})

    def _finish(self, merged: dict[str, Any]) -> Resources:
        if self.document and merged.get("deepspeed_config"):
            merged["deepspeed_config"] = str(self.document.resolve(merged["deepspeed_config"]))
        if not merged.get("gpus"):
            merged.pop("jobs_per_gpu", None)
        return Resources(**merged).with_memory_for_its_ranks()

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


def _override(general: dict[str, Any], specific: dict[str, Any]) -> dict[str, Any]:
    return general | specific | ({"memory_per_rank": None} if "memory" in specific else {})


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
        if resources.jobs_per_gpu > 1:
            _check_sharing(step, resources, profile)
        if resources.deepspeed_config and not Path(resources.deepspeed_config).is_file():
            raise profile.error(
                ("resources",),
                f"the deepspeed_config {resources.deepspeed_config} is missing. "
                "A relative path starts at the profile's folder.",
            )
        check_parallelism(step, resources, plan.graph.steps, plan.store.path)


def _check_sharing(step: Step, resources: Resources, profile: Profile) -> None:
    if profile.scheduler != "local":
        problem = (
            "the scheduler hands out whole GPUs. Remove it; `trials_per_job` puts several "
            "trials in one job."
        )
    elif (count := max(resources.gpus, resources.num_ranks)) > 1:
        problem = (
            f"it has {count} {'GPUs' if resources.gpus > 1 else 'processes'}, and only a job of "
            f"one can share a GPU. Set 'jobs_per_gpu: 1' for '{step.kind.stage}' in `resources`."
        )
    else:
        return
    is_general = resources.jobs_per_gpu == profile.settings.jobs_per_gpu
    raise profile.error(
        ("jobs_per_gpu" if is_general else "resources",),
        f"'{step.name}' would get 'jobs_per_gpu: {resources.jobs_per_gpu}', but {problem}",
    )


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
            hint = "Remove it; `trials_per_job` puts several trials in one job."
            raise UserError(f"makelm can't use Snakemake's '{key}'. {hint}")
    if folder is None or not (folder / "makelm.yaml").exists():
        return Profile(ProfileSettings(), None, snakemake)
    document = read_document(folder / "makelm.yaml")
    settings = validate(ProfileSettings, document.data, document, ())
    for name in settings.resources:
        if name != "default" and (stage := name.partition(".")[0]) not in STAGES:
            message = f"'{stage}' is not a stage. {suggest(stage, ['default', *STAGES])}"
            raise document.error(("resources", name), message)
    if settings.container and settings.python:
        raise document.error(("python",), "an image brings its own Python. Remove one of the two.")
    if settings.login.image not in (None, HOST) and not settings.container:
        raise document.error(("login", "image"), "this needs a `container`, to name the runtime.")
    profile = Profile(settings, document, snakemake)
    if settings.gpu_groups is not None and profile.scheduler != "local":
        message = "the scheduler hands out the GPUs. Remove this, and set `gpus` in `resources`."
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
