"""Study files as people write them, and their limits."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from makelm.config.document import MAX_BYTES, parse_document, read_document
from makelm.errors import UserError

CLEAN = {"a": {"b": [1, {"c": "x\ty", "d": 0.001}], "e": None}}
TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**18), 10**18) | st.floats(1e-90, 1e90) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab 1:#"), inner),
    max_leaves=8,
)
PIECES = [*"a1 \t\n:-[]{},#'\"|>?!%\\", "&x ", "*x", "<<: ", "---\n", "\\ud83d", "\x00"]


def parse(text):
    return parse_document(Path("/study.yaml"), text).data


@pytest.mark.parametrize(
    "text",
    [
        'a:\n  b:\n    - 1\n    - c: "x\\ty"\n      d: 1e-3\n  e: ~\n',
        'a:\n\tb:\n\t\t- 1\n\t\t- c: "x\ty"\n\t\t  d: 1e-3\n\te: ~\n',
        'a:\t\n  b:\t[1,\t{c: "x\ty", d:\t.001}]\t# note\n\t\n  e:\n',
        json.dumps(CLEAN, indent="\t"),
    ],
)
def test_tabs_are_spaces_except_within_a_value(text):
    assert parse(text) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n    b: 1\n\tc: 2", "study.yaml:3: tabs and spaces mix"),
        ("a:\n  b:\u00a01\n  c: 2", "Line 2 has a no-break space"),
        ('a: 1\nb: "\\ud83d"', "study.yaml:2: .* half of a character"),
        ("a: 1\n---\nb: 2", "study.yaml:2: not valid YAML"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=message):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 100_000,
        "".join(f"{' ' * depth}a:\n" for depth in range(40)),
        "a: [" + "1," * 1_000_000 + "]",
        f"a: &a {'x' * 10_000}\nb: [{'*a,' * 2000}]",
        "a: &a [*a]",
        "a: &a {<<: *a}",
    ],
    ids=["brackets", "nesting", "values", "aliased text", "a circle", "a circle of merges"],
)
def test_past_a_limit_the_refusal_names_it(text):
    with pytest.raises(
        UserError, match=r"study.yaml(:\d+)?: over 200,000 keys and values, 30 levels"
    ):
        parse(text)


def test_a_huge_file_is_not_read(tmp_path):
    (tmp_path / "study.yaml").write_text("#" * (MAX_BYTES + 1))
    with pytest.raises(UserError, match="over 4 MB"):
        read_document(tmp_path / "study.yaml")


def test_paths_start_at_home_or_at_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    document = parse_document(tmp_path / "mes études" / "study.yaml", "")
    assert document.resolve("~/data") == tmp_path / "home" / "data"
    assert document.resolve("../data") == tmp_path / "data"


def test_every_placeholder_is_named_and_nothing_else(tmp_path):
    text = "a: FILL_IN a folder\nb:\n  - x\n  - FILL_IN\nc: FILL_INS/text\nd: not FILL_IN"
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(UserError) as caught:
        read_document(tmp_path / "study.yaml")
    lines = [line.rpartition("/")[2] for line in str(caught.value).split("\n")[1:]]
    assert lines == ["study.yaml:1: a: a folder", "study.yaml:4: b: a value"]


@settings(deadline=None, derandomize=True, database=None)
@given(VALUES, st.sampled_from([None, 2, "\t"]))
def test_whatever_json_spells_is_read_back(value, indent):
    assert parse(json.dumps({"a": value}, indent=indent)) == {"a": value}


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_read_or_refused(text):
    with suppress(UserError):
        assert isinstance(parse(text), dict)
