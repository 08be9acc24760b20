"""A profile's `container` section, and the command that runs a step inside it."""

import getpass
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from makelm.config.settings import InvalidSetting, OneOrMore, Settings
from makelm.errors import UserError

PACKAGE = Path(__file__).resolve().parents[2]
_IMAGE_HOME = Path("/opt/makelm")
_SOURCE = _IMAGE_HOME / "source"
PYTHON = str(_IMAGE_HOME / "venv" / "bin" / "python")
"""The interpreter in every image."""

INHERITED = (
    *("CUDA_*", "NCCL_*", "GLOO_*", "TORCH_*", "PYTORCH_*", "OMP_*", "*_NUM_THREADS"),
    *("SLURM_*", "PJM_*", "PMIX_RANK", "PMI_RANK", "PLE_*", "OMPI_COMM_WORLD_*"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("MAKELM_*", "HF_TOKEN", "HF_ENDPOINT", "HF_*_OFFLINE", "TZ"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
"""Devices, ranks, deadlines and access to the hub: what a step needs from where it starts."""

# A mount on one of these would replace the image's programs with the host's.
_IMAGE_FOLDERS = {"/", "/bin", "/etc", "/lib", "/opt", "/usr", "/usr/bin", "/usr/lib", "/usr/local"}
_PYTHON_ENV = {"PYTHONPATH": str(_SOURCE), "PYTHONNOUSERSITE": "1", "PYTHONSAFEPATH": "1"}
# An engine's container would outlive a killed client, and go on using its GPUs. So the client's
# input stays open for as long as it lives, and the container ends when that input closes.
_WHILE_CLIENT_LIVES = "trap '' INT TERM USR1; exec 2>&-; while kill -0 $$; do sleep 0.5; done"
_END_WITH_INPUT = 'exec 3<&0 </dev/null; (cat; kill -KILL $$) <&3 >/dev/null 2>&1 & exec "$@" 3<&-'


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    read_only: bool

    def __post_init__(self) -> None:
        if str(self.target) in _IMAGE_FOLDERS:
            raise UserError(
                f"Mounting {self.target} would hide the image's own programs. "
                "Keep the files in a folder of their own."
            )

    @classmethod
    def parse(cls, bind: str) -> Self:
        source, *rest = bind.split(":")
        mode = rest.pop() if rest and rest[-1] in ("ro", "rw") else "rw"
        paths = [Path(os.path.expandvars(path)).expanduser() for path in (source, *rest)]
        if len(paths) > 2 or not all(path.is_absolute() for path in paths):
            raise UserError(
                f"'{bind}' is not a bind. Write /data, /data:ro or /host/folder:/folder:ro, "
                "with absolute paths"
            )
        return cls(paths[0], paths[-1], mode == "ro")

    def option(self) -> str:
        # Every runtime reads --mount as a line of CSV, so any path can be quoted.
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}"]
        quoted = ['"' + f.replace('"', '""') + '"' if re.search('[,"]', f) else f for f in fields]
        return ",".join(quoted + ["readonly"] * self.read_only)


class Container(Settings):
    runtime: Literal["docker", "podman", "apptainer", "singularity"]
    image: str = Field(min_length=1)
    """A SIF file (Apptainer and Singularity), or a registry reference."""
    binds: OneOrMore[str] = Field(default_factory=list)
    """Further host folders, as SOURCE[:TARGET][:ro]."""
    args: OneOrMore[str] = Field(default_factory=list)
    """Further options for `docker run` or `apptainer exec`, a word each."""

    @field_validator("binds")
    @classmethod
    def _check_binds(cls, binds: list[str]) -> list[str]:
        try:
            for bind in binds:
                Mount.parse(bind)
        except UserError as error:
            raise ValueError(str(error)) from None
        return binds

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if self.image.startswith("-"):
            raise InvalidSetting("image", f"'{self.image}' is an option. Put it under `args`")
        if self.names_file and not self.uses_sif:
            raise InvalidSetting(
                "image",
                f"{self.runtime} runs images by name, not from a file. "
                "Give a name such as makelm-cpu, or use the runtime apptainer",
            )
        return self

    @property
    def uses_sif(self) -> bool:
        return self.runtime in ("apptainer", "singularity")

    @property
    def names_file(self) -> bool:
        local = self.image.endswith((".sif", ".simg", ".tar")) or self.image[0] in "/.~$"
        return local and "://" not in self.image


@dataclass(frozen=True)
class Image:
    """An image that is ready to run; `store.prepare` makes one."""

    location: str
    """The SIF's path, or the engine's image id, which a rebuild under the same tag leaves alone."""
    digest: str
    machine: str | None = None
    """x86_64 or aarch64, where the image says."""
    rootless: bool = False
    """Whether the engine maps the container's root to the user."""


def wrap(
    container: Container,
    image: Image,
    command: Sequence[str],
    *,
    folder: Path,
    home: Path,
    writable: Iterable[Path] = (),
    read_only: Iterable[Path] = (),
    env: Mapping[str, str] | None = None,
    inherit: Iterable[str] = (),
    gpus: bool = False,
) -> list[str]:
    """The argv that runs `command` in the image, in the working folder `folder`.

    `folder` and `home` (HOME, for libraries' caches) are writable; every path keeps its name, and
    must exist when the command starts. The values of `env` show in the argv. `INHERITED` and
    `inherit` are names, where `*` is a wildcard: their values are read only when the argv runs, so
    each rank under `srun` or `mpiexec` gets its own, and secrets stay out of logs and `ps`.
    """
    folder, home = folder.absolute(), home.absolute()
    patterns = [*INHERITED, *inherit]
    fixed = {"USER": getpass.getuser(), **(env or {}), **_PYTHON_ENV}
    for name in (*(pattern.replace("*", "X") for pattern in patterns), *fixed):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UserError(f"'{name}' is not a variable name. Use letters, digits and _.")
    shared_memory = [] if _can_share_ipc(container, image) else [Path("/dev/shm")]
    mounts = _mounts(container, [folder, home, *writable, *shared_memory], read_only)
    options = [word for mount in mounts for word in ("--mount", mount.option())]

    if container.uses_sif:
        if ":" in str(home):
            raise UserError(f"{container.runtime} can't use {home}: rename it without the colon.")
        prefix = f"{container.runtime.upper()}ENV_"
        launch = ["env", *(f"{prefix}{name}={value}" for name, value in fixed.items())]
        launch += [container.runtime, "exec", "--cleanenv", "--no-eval", "--home", str(home)]
        launch += ["--pwd", str(folder), *["--nv"] * gpus]
        each, start = f'export "{prefix}$name=${{!name}}"', 'exec "$@"'
    else:
        launch = [container.runtime, "run", *_engine_options(container, image, gpus)]
        launch += ["--workdir", str(folder)]
        launch += [f"--env={name}={value}" for name, value in {**fixed, "HOME": home}.items()]
        each = 'names+=("--env=$name")'
        start = f'exec "$1" "$2" "${{names[@]}}" "${{@:3}}" < <({_WHILE_CLIENT_LIVES})'
        command = ["sh", "-c", _END_WITH_INPUT, "sh", *command]
    # Shell, because a compute node may have no Python outside the image.
    script = (
        f"for name in $(compgen -e); do case $name in {'|'.join(patterns)}) {each};; esac; done"
    )
    launch += [*options, *container.args, image.location, *command]
    return ["bash", "--norc", "-c", f"{script}; {start}", "makelm-container", *launch]


def _can_share_ipc(container: Container, image: Image) -> bool:
    """Rootless Docker fails at `--ipc=host` before 23.0, and since then mounts /dev/shm for it."""
    return not (container.runtime == "docker" and image.rootless)


def _engine_options(container: Container, image: Image, gpus: bool) -> list[str]:
    # --init: as process 1 the step would not die of signals. The host's network, name and shared
    # memory let ranks find each other.
    options = ["--rm", "--init", "--interactive", "--pull=never", "--network=host", "--uts=host"]
    options += ["--ipc=host"] * _can_share_ipc(container, image)
    options += ["--security-opt=label=disable"]
    if not image.rootless:
        options.append(f"--user={os.getuid()}:{os.getgid()}")
        options += [f"--group-add={group}" for group in os.getgroups()]
    if gpus:
        # podman 4 accepts --gpus and ignores it, while a missing CDI device is an error.
        docker = container.runtime == "docker"
        options.append("--gpus=all" if docker else "--device=nvidia.com/gpu=all")
    return options


def _mounts(
    container: Container, writable: Iterable[Path], read_only: Iterable[Path]
) -> list[Mount]:
    """One mount for each target, parents first. A path given both ways is writable."""
    wanted = {Path(os.path.normpath(path.absolute())): True for path in read_only}
    wanted |= {Path(os.path.normpath(path.absolute())): False for path in writable}
    mounts: dict[Path, Mount] = {}
    for path, protected in sorted(wanted.items(), key=lambda item: not item[1]):
        mounts[path.resolve()] = Mount(path.resolve(), path.resolve(), protected)
    for path in sorted(wanted):
        # A name that passes a symbolic link works as it is if the link lies in a mounted folder.
        links = [part for part in (path, *path.parents) if part.is_symlink()]
        if not all(any(parent in mounts for parent in link.parents) for link in links):
            mounts[path] = Mount(path.resolve(), path, mounts[path.resolve()].read_only)
    for mount in (*map(Mount.parse, container.binds), Mount(PACKAGE, _SOURCE / "makelm", True)):
        mounts[mount.target] = mount
    return [mounts[target] for target in sorted(mounts)]
