"""The workdir's `makelm.lock`: the commit that each remote source meant when first fetched."""

from collections.abc import Callable
from pathlib import Path

from makelm.errors import UserError
from makelm.files import locked, read_json, write_json

FORMAT_VERSION = 1


def read_pins(workdir: Path) -> dict[str, str]:
    path = workdir / "makelm.lock"
    if not path.exists():
        return {}
    try:
        return dict(read_json(path)["revisions"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it, or delete it to resolve revisions anew."
        ) from None


def source_name(repo_type: str, repo: str, revision: str | None) -> str:
    return f"{repo_type}:{repo}@{revision or 'main'}"


def pinned(workdir: Path, source: str, resolve: Callable[[], str]) -> str:
    """The commit recorded for `source`; `resolve` is asked only the first time."""
    with locked(workdir / "store" / "locks" / "makelm.lock"):
        pins = read_pins(workdir)
        if source not in pins:
            pins[source] = resolve()
            revisions = dict(sorted(pins.items()))
            write_json(workdir / "makelm.lock", {"format": FORMAT_VERSION, "revisions": revisions})
        return pins[source]
