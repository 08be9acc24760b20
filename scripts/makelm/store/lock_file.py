"""The workdir's `makelm.lock`: the commit that each remote source meant when first fetched."""

from collections.abc import Callable
from pathlib import Path

from makelm.errors import UserError
from makelm.files import read_json, refresh, write_json
from makelm.locks import locked
from makelm.planning.graph import Graph
from makelm.planning.pins import revision_field
from makelm.store.manifest import Manifest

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
        refresh(workdir)
        pins = read_pins(workdir)
        if source not in pins:
            pins[source] = resolve()
            revisions = dict(sorted(pins.items()))
            write_json(workdir / "makelm.lock", {"format": FORMAT_VERSION, "revisions": revisions})
        return pins[source]


def check_revisions(graph: Graph, manifests: dict[str, Manifest]) -> None:
    """Refuse a pinned study in a workdir that holds another commit of one of its sources."""
    for key, source in graph.outline.source.hub_steps.items():
        wanted = graph.study.pins.revisions.get(source)
        stored = manifests[key].result[revision_field(source)] if key in manifests else None
        if wanted and stored not in (None, wanted):
            message = f"this workdir holds commit {stored} of it. Use an empty workdir."
            raise graph.document.error(("pins", "revisions", source), message)
