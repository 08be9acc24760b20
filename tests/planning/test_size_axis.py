"""An arm that is labelled with a size has that size, or the user is told."""

import pytest
from support.studies import Project, tiny_bert

from makelm.errors import UserError

SIZES = ["tiny", "mini"]
AXES = [
    {"matrix": {"model.size": SIZES}},
    {"matrix": {"model": SIZES}},
    {"matrix": {"scale": {size: {"model": {"size": size}} for size in SIZES}}},
    {"grid": {"model.size": SIZES}},
]


def shapes(folder, **changes):
    steps = Project(folder, pretrain={"bert": tiny_bert(**changes)}).plan().todo.values()
    models = [step.settings["model"] for step in steps if step.kind.name == "mlm"]
    return sorted((model["layers"], model["hidden_size"]) for model in models)


@pytest.mark.parametrize("axis", AXES)
def test_an_axis_without_effect_is_refused(tmp_path, axis):
    with pytest.raises(UserError, match="'layers' and 'hidden_size' override every size"):
        shapes(tmp_path, model={"layers": 1, "hidden_size": 16}, **axis)


@pytest.mark.parametrize("axis", AXES)
def test_an_axis_with_a_partial_effect_is_warned_of(tmp_path, caplog, axis):
    assert shapes(tmp_path, model={"layers": 1}, **axis) == [(1, 128), (1, 256)]
    assert caplog.text.count("every size of the axis gets the entry's 'layers'") == 1


def test_a_shape_that_shows_in_the_labels_is_fine(tmp_path, caplog):
    matrix = {"model.size": SIZES, "model.layers": [3]}
    assert shapes(tmp_path, model={"layers": 1}, matrix=matrix) == [(3, 128), (3, 256)]
    assert "every size" not in caplog.text
