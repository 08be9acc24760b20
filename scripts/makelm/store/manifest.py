"""A step's `manifest.json`. It is written last, and it alone says that the step is done."""

import functools
import importlib.metadata
import json
import os
import platform
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import xxhash

from makelm.errors import UserError
from makelm.files import read_json
from makelm.planning.steps import digest_of
from makelm.version import __version__

FORMAT_VERSION = 1
_PACKAGES = ("torch", "transformers", "tokenizers", "datasets", "deepspeed", "peft", "numpy")


@dataclass(frozen=True)
class Manifest:
    key: str
    stage: str
    kind: str
    kind_version: int
    name: str
    settings: dict[str, Any]
    keyed_settings: dict[str, Any]
    inputs: dict[str, dict[str, Any]]
    """By role: the `digest` that it had, and its `stage` and `key`, or its `path` and `files`.
    `content` is a hash of what the step could see of it."""
    outputs: dict[str, dict[str, Any]]
    """By relative path: `bytes` and `checksum`."""
    result: dict[str, Any]
    digest: str
    """A hash of the outputs and the result."""
    code: dict[str, str]
    packages: dict[str, str]
    hardware: dict[str, Any]
    resources: dict[str, Any]
    started: str
    seconds: float
    measurements: dict[str, Any] = field(default_factory=dict)
    image_digest: str | None = None
    corrections: list[str] = field(default_factory=list)
    """Those of `store.corrections` that the code had, for this kind of step."""
    reused_from: str | None = None
    """The key under which it was computed, if its files came from a twin. The code, hardware and
    times are then that run's."""
    format: int = FORMAT_VERSION

    @property
    def run(self) -> tuple[str, str]:
        """The same for all manifests that stand for one computation."""
        return self.reused_from or self.key, self.started

    @property
    def status(self) -> str:
        return str(self.result.get("status", "ok"))


def output_digest(outputs: dict[str, dict[str, Any]], result: dict[str, Any]) -> str:
    """Of the result as it will be read back: JSON turns keys that are numbers into texts."""
    return digest_of([outputs, json.loads(json.dumps(result))])


def read_manifest(path: Path) -> Manifest | None:
    try:
        stored = read_json(path)
        if stored["format"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer makelm. Upgrade this one.")
        known = {field.name for field in fields(Manifest)}
        return Manifest(**{name: value for name, value in stored.items() if name in known})
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        hint = "Restore it, or delete it to have the step run again."
        raise UserError(f"{path} is damaged ({error}). {hint}") from None


@functools.cache
def code_version() -> dict[str, str]:
    """The release, and a hash of the source, which also tells edited checkouts apart."""
    digest = xxhash.xxh3_64()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return {"version": __version__, "source": digest.hexdigest()}


def package_versions() -> dict[str, str]:
    """Python and the libraries that this process has used."""
    used = [name for name in _PACKAGES if name in sys.modules]
    return {"python": platform.python_version(), **{name: _version(name) for name in used}}


@functools.cache
def _version(package: str) -> str:
    return importlib.metadata.version(package)


def hardware() -> dict[str, Any]:
    found: dict[str, Any] = {
        "host": platform.node(),
        "machine": platform.machine(),
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
    }
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        found["gpu"] = torch.cuda.get_device_name()
    return found


@functools.cache
def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
