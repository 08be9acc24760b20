"""The step graph, with a box for the steps that share a rule and an entry, laid out in columns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from grandalf.graphs import Edge, Graph, Vertex
from grandalf.layouts import SugiyamaLayout

from makelm.report.html.step_pages import StepPage

BOX_WIDTH, BOX_HEIGHT = 150, 58
_COLUMN_GAP, _ROW_GAP = 44, 14


@dataclass(eq=False)
class Box:
    rule: str
    entry: str
    pages: list[StepPage] = field(default_factory=list)
    parents: dict["Box", None] = field(default_factory=dict)
    x: int = 0
    y: int = 0

    @property
    def states(self) -> Counter[str]:
        return Counter(page.state for page in self.pages)


@dataclass(frozen=True)
class StepGraph:
    boxes: list[Box]
    arrows: list[str]
    """As SVG paths."""
    width: int
    height: int


def lay_out(pages: Mapping[str, StepPage]) -> StepGraph:
    """`pages` has parents first."""
    boxes: dict[tuple[str, str], Box] = {}
    box_of: dict[str, Box] = {}
    for key, page in pages.items():
        name = (page.step.rule, page.step.entry)
        box = box_of[key] = boxes.setdefault(name, Box(*name))
        box.pages.append(page)
        box.parents |= {box_of[parent]: None for parent in page.step.parents}
        box.parents.pop(box, None)
    vertices = {box: Vertex(box) for box in boxes.values()}
    edges = [Edge(vertices[one], vertices[box]) for box in vertices for one in _direct_parents(box)]
    arrows, top = [], 0
    for component in Graph(list(vertices.values()), edges).C:
        paths, top = _place(component, top)
        arrows += paths
    width = max(box.x for box in boxes.values()) + BOX_WIDTH
    return StepGraph(list(boxes.values()), arrows, width, top - _ROW_GAP)


def _place(component: Any, top: int) -> tuple[list[str], int]:
    """Places its boxes from `top` down, and returns its arrows and the next free height."""
    for vertex in component.sV:
        vertex.view = SimpleNamespace(w=BOX_HEIGHT, h=BOX_WIDTH)  # grandalf's layers are rows.
    layout = SugiyamaLayout(component)
    layout.xspace, layout.dw = _ROW_GAP, 0
    layout.init_all()
    layout.draw()
    views = [vertex.view for layer in layout.layers for vertex in layer]
    shift = top - min(view.xy[0] - view.w / 2 for view in views)

    def middle_left(vertex: Any) -> tuple[int, int]:
        return layout.grx[vertex].rank * (BOX_WIDTH + _COLUMN_GAP), round(vertex.view.xy[0] + shift)

    for vertex in component.sV:
        vertex.data.x, middle = middle_left(vertex)
        vertex.data.y = middle - BOX_HEIGHT // 2
    arrows = []
    for edge in component.sE:
        # An arrow that skips columns has a gap kept free in each.
        stops = {*edge.v, *layout.ctrls.get(edge, {}).values()}
        arrows.append(_arrow(sorted(map(middle_left, stops))))
    return arrows, round(max(view.xy[0] + view.w / 2 for view in views) + shift) + _ROW_GAP


def _arrow(stops: list[tuple[int, int]]) -> str:
    path = f"M{stops[0][0] + BOX_WIDTH} {stops[0][1]}"
    for (_, before), (x, y) in pairwise(stops):
        middle = x - _COLUMN_GAP // 2
        path += f"H{x - _COLUMN_GAP}C{middle} {before} {middle - 6} {y} {x - 2} {y}"
    return path


def _ancestors(box: Box) -> set[Box]:
    found, waiting = set(), list(box.parents)
    while waiting:
        if (ancestor := waiting.pop()) not in found:
            found.add(ancestor)
            waiting += ancestor.parents
    return found


def _direct_parents(box: Box) -> list[Box]:
    """Without those that it also reaches through another, whose arrows would add only clutter."""
    indirect = {each for parent in box.parents for each in _ancestors(parent) if each is not parent}
    return [parent for parent in box.parents if parent not in indirect] or list(box.parents)
