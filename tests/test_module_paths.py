"""Module paths that stand in strings, which mypy does not follow, lead somewhere."""

import ast
import pkgutil
import re
from pathlib import Path

from support.step_types import step_types

import makelm

PACKAGE = Path(makelm.__file__).parent
MODULE_PATH = re.compile(r"makelm(\.\w+)+(:\w+)?")
COMMAND = re.compile(r"-m (makelm(?:\.\w+)+)")
NOT_MODULES = {
    "makelm.def", "makelm.lock", "makelm.yaml",  # Files.
    "makelm.key", "makelm.name", "makelm.outcome",  # Attributes of a trace.
    "makelm.mark", "makelm.worker",  # A codec's error handler, and a logger.
}  # fmt: skip


def strings_in(path):
    """Literals, and f-strings whose fields are `__name__` or names of literals."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    known = {"__name__": ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))):
                known[name] = text

    def text_of(node):
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.JoinedStr(parts):
                return "".join(map(text_of, parts))
            case ast.FormattedValue(ast.Name(name)) if name in known:
                return known[name]
        return "?"

    parts = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    return {text_of(node) for node in nodes if node not in parts}


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_module_path_in_a_string_resolves():
    strings = {text for path in PACKAGE.rglob("*.py") for text in strings_in(path)}
    names = {text for text in strings if MODULE_PATH.fullmatch(text)} - NOT_MODULES
    names |= {name for text in strings for name in COMMAND.findall(text)}
    assert any(":" in name for name in names)
    assert sorted(name for name in names if not resolves(name)) == []


def test_every_step_type_names_functions_that_exist():
    names = {name for one in step_types() for name in (one.function, one.part_function) if name}
    assert sorted(name for name in names if not resolves(name)) == []
