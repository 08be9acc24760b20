"""Messages spell values as a study does, and say where they cut."""

import ast
import re
from pathlib import Path

import pytest
import yaml
from support.studies import Project, tiny_bert

import makelm
from makelm.errors import UserError, suggest
from makelm.spelling import ending, excerpt, quoted, spelled


def test_a_spelled_value_reads_back_as_itself():
    value = {"a": [True, None, 0.5, "b c", "true", "12", "x: y", "it's", "net.py:Net"], "é": {}}
    assert yaml.safe_load(spelled(value)) == value
    assert spelled({"betas": (0.9, 3e-4), "on": False}) == "{betas: [0.9, 3e-4], on: false}"


def test_a_cut_is_marked_and_spares_words():
    assert excerpt("the quick brown fox jumps", 13) == "the quick..."
    assert excerpt("a " + "b" * 30, 10) == "a bbbbbbbb..."
    assert ending("the quick brown fox jumps\n", 12) == "...fox jumps"
    assert quoted("one\ntwo\x1b[0m") == r"'one\ntwo\u001b[0m'"
    assert suggest("?", range(100, 145)).endswith("139 and 5 more.")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"steps": {"a": [True, None]}}, "but is {a: [true, null]}."),
        ({"schedule": ["linear", False]}, "not [linear, false]."),
        ({"tokenizer": [True]}, "pretrain.bert.tokenizer: [true] is no tokenizer. Name one"),
        ({"precision": False}, "false is not valid here"),
    ],
)
def test_a_refused_setting_is_spelt_as_in_the_study(tmp_path, change, shown):
    with pytest.raises(UserError) as refusal:
        Project(tmp_path, pretrain={"bert": tiny_bert(**change)}).plan()
    assert shown in str(refusal.value)


def test_no_error_has_a_repr_or_an_unmarked_cut():
    found = []
    for path in Path(makelm.__file__).parent.rglob("*.py"):
        if not re.search(rb"!r[:}]|:[^\]\n]*\]}", path.read_bytes()):
            continue
        raised = (
            node for node in ast.walk(ast.parse(path.read_bytes())) if type(node) is ast.Raise
        )
        for field in (one for node in raised for one in ast.walk(node)):
            if isinstance(field, ast.FormattedValue):
                is_cut = isinstance(getattr(field.value, "slice", None), ast.Slice)
                if is_cut or field.conversion == ord("r"):
                    found.append(f"{path}:{field.lineno}")
    assert not found
