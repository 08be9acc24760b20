"""Refuses a pinned study in a workdir that holds another commit of one of its sources."""

from makelm.store.manifest import Manifest
from makelm.study.builder import Graph
from makelm.study.pins import revision_field


def check_revisions(graph: Graph, manifests: dict[str, Manifest]) -> None:
    for key, source in graph.outline.source.hub_steps.items():
        pinned = graph.study.pins.revisions.get(source)
        stored = manifests[key].result[revision_field(source)] if key in manifests else None
        if pinned and stored not in (None, pinned):
            message = f"this workdir holds commit {stored} of it. Use an empty workdir."
            raise graph.document.error(("pins", "revisions", source), message)
