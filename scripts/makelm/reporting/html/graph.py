"""The step graph, with a box for the steps that share a rule and an entry, laid out in columns."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from makelm.reporting.html.step_pages import StepPage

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
    columns = defaultdict(list)
    for box, column in _columns(list(boxes.values())).items():
        columns[column].append(box)
    for column, members in sorted(columns.items()):
        free = 0
        for box in sorted(members, key=_level_of_parents):
            box.x = column * (BOX_WIDTH + _COLUMN_GAP)
            box.y = max(free, round(_level_of_parents(box)))
            free = box.y + BOX_HEIGHT + _ROW_GAP
    arrows = [_arrow(parent, box) for box in boxes.values() for parent in _direct_parents(box)]
    width = max(box.x for box in boxes.values()) + BOX_WIDTH
    height = max(box.y for box in boxes.values()) + BOX_HEIGHT
    return StepGraph(list(boxes.values()), arrows, width, height)


def _ancestors(box: Box) -> set[Box]:
    found, waiting = set(), list(box.parents)
    while waiting:
        if (ancestor := waiting.pop()) not in found:
            found.add(ancestor)
            waiting += ancestor.parents
    return found


def _columns(boxes: list[Box]) -> dict[Box, int]:
    """After all parents. A box without any stands just before its first child."""
    columns: dict[Box, int] = {}
    for box in sorted(boxes, key=lambda box: len(_ancestors(box) | {box})):
        columns[box] = max((columns.get(parent, 0) + 1 for parent in box.parents), default=0)
    for box in (box for box in boxes if not box.parents):
        children = [columns[other] for other in boxes if box in other.parents]
        columns[box] = min(children, default=1) - 1
    return {box: columns[box] for box in boxes}


def _direct_parents(box: Box) -> list[Box]:
    """Without those that it also reaches through another, whose arrows would add only clutter."""
    indirect = {each for parent in box.parents for each in _ancestors(parent) if each is not parent}
    return [parent for parent in box.parents if parent not in indirect] or list(box.parents)


def _level_of_parents(box: Box) -> float:
    return fmean(parent.y for parent in _direct_parents(box)) if box.parents else 0.0


def _arrow(start: Box, end: Box) -> str:
    x1, y1 = start.x + BOX_WIDTH, start.y + BOX_HEIGHT // 2
    x2, y2 = end.x - 2, end.y + BOX_HEIGHT // 2
    turn, middle = x2 - _COLUMN_GAP + 2, x2 - _COLUMN_GAP // 2
    return f"M{x1} {y1}H{turn}C{middle} {y1} {middle - 6} {y2} {x2} {y2}"
