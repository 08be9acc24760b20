"""No arrow of the step graph passes through a box."""

import random
import re
from itertools import combinations
from types import SimpleNamespace

import pytest

from makelm.report.html.graph import BOX_HEIGHT, BOX_WIDTH, lay_out


@pytest.mark.parametrize("seed", range(30))
def test_arrows_go_round_boxes_and_boxes_stay_apart(seed):
    draw, pages = random.Random(seed), {}
    for key in map(str, range(14)):
        parents = draw.sample(list(pages), min(len(pages), draw.randrange(3)))
        step = SimpleNamespace(rule=draw.choice([key, key, "shared"]), entry="", parents=parents)
        pages[key] = SimpleNamespace(step=step)
    graph = lay_out(pages)
    for one, other in combinations(graph.boxes, 2):
        assert one.x != other.x or abs(one.y - other.y) >= BOX_HEIGHT
    assert all(0 <= box.y <= graph.height - BOX_HEIGHT + 1 for box in graph.boxes)
    for arrow in graph.arrows:
        # Curves lie between columns, and a level stretch follows each that isn't the last.
        for x, y in (map(int, end) for end in re.findall(r"(\d+) (\d+)H", arrow)[1:]):
            assert not any(box.x == x + 2 and 0 <= y - box.y <= BOX_HEIGHT for box in graph.boxes)
    assert graph.width == max(box.x for box in graph.boxes) + BOX_WIDTH
