"""The study and the profile that an importer builds, with the origin of every value."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from makelm.assets import assets_folder
from makelm.config.document import Address, placeholder, read_document
from makelm.importers.options import JobFile, Option, Value, derived, dotted
from makelm.importers.secrets import without_credentials
from makelm.importers.values import spelled, unknown, unknown_parts

STORE = "The store names and keeps all outputs, under the workdir."
IMAGE = "Steps run in makelm's own environment, or in the image that the profile names."


@dataclass
class Section:
    """A place in the study or in the profile."""

    label: str
    root: dict[str, Any] = field(default_factory=dict)
    origins: dict[Address, tuple[Option, ...]] = field(default_factory=dict)
    address: Address = ()

    def at(self, *parts: str) -> "Section":
        return Section(self.label, self.root, self.origins, (*self.address, *parts))

    def put(self, name: str, given: Any, *sources: Value[Any] | None) -> None:
        """Set a dotted field to a `Value`, or to a plain value from `sources`. None sets none."""
        if given is None:
            return
        value = given if isinstance(given, Value) else Value(given)
        address = (*self.address, *name.split("."))
        parent = self.root
        for part in address[:-1]:
            parent = parent.setdefault(str(part), {})
        parent[str(address[-1])] = value.value
        self.origins[address] = derived(None, value, *sources).origins
        for origin in self.origins[address]:
            origin.targets.append(f"{self.label}{dotted(address)}")

    @classmethod
    def scratch(cls) -> "Section":
        """A section that is never written, for values that `withdraw` will take back."""
        return cls("scratch: ")

    def withdraw(self, reason: str) -> None:
        for origin in {origin for origins in self.origins.values() for origin in origins}:
            origin.targets = [name for name in origin.targets if not name.startswith(self.label)]
            origin.leave(reason)

    def fill(self, fixed: dict[str, Any]) -> None:
        """Set what the tool always does."""
        for name, value in fixed.items():
            self.put(name, value)


@dataclass
class Conversion:
    file: JobFile
    tool: str
    base_profile: str = "gpu"
    """The built-in profile that `profile` is laid over."""
    study: Section = field(default_factory=lambda: Section(""))
    profile: Section = field(default_factory=lambda: Section("profile: "))
    differences: list[str] = field(default_factory=list)
    """Where the study does something else than the job did."""
    found: list[str] = field(default_factory=list)
    """The job's paths that this machine has."""

    def base_settings(self) -> dict[str, Any]:
        """The built-in profile, less what describes one site."""
        base = read_document(assets_folder() / "profiles" / self.base_profile / "makelm.yaml").data
        return {name: value for name, value in base.items() if name not in ("pjm", "env")}

    def profile_settings(self) -> dict[str, Any]:
        return _laid_over(self.base_settings(), self.profile.root)  # type: ignore[no-any-return]

    def differs(self, note: str) -> None:
        if note not in self.differences:
            self.differences.append(note)

    def new_name(self, section: str, wish: str) -> str:
        """A free name for a dataset or an entry, which can be a file's name too."""
        stem = re.sub(r"[^\w+-]+", "_", wish).strip("_+-")[:60] or "data"
        sections = ("datasets",) if section == "datasets" else ("pretrain", "finetune", "evaluate")
        taken = {name.lower() for part in sections for name in self.study.root.get(part, {})}
        names = (f"{stem}_{number}" if number > 1 else stem for number in range(1, len(taken) + 2))
        return next(name for name in names if name.lower() not in taken)

    def find(self, written: str, *, suffixes: tuple[str, ...] = ("",)) -> Path | None:
        """The job's path on this machine. A relative one started at the tool's checkout."""
        written = re.sub(f"^{re.escape(unknown('$HOME'))}", "~", written)
        if not written or unknown_parts(written):
            return None
        folder = self.file.path.absolute().parent
        for start in (folder, folder.parent, Path.cwd()):
            path = start / os.path.expanduser(written)  # noqa: PTH111 (never raises)
            if all(os.path.exists(f"{path}{suffix}") for suffix in suffixes):  # noqa: PTH110
                return path
        return None

    def path(self, old: Value[str], wanted: str, suffixes: tuple[str, ...] = ("",)) -> Value[str]:
        """The path if this machine has it, or else a placeholder that asks for `wanted`."""
        if not (path := self.find(old.value, suffixes=suffixes)):
            return to_fill_in(wanted, old)
        self.found.append(str(path))
        return derived(str(path), old)


def _laid_over(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    return base | {name: _laid_over(base.get(name), value) for name, value in own.items()}


def to_fill_in(wanted: str, old: Value[str] | None = None) -> Value[str]:
    was = f" (was {without_credentials(spelled(old.value))})" if old and old.given else ""
    return derived(placeholder(f"{wanted}{was}"), old)
