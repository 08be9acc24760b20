"""Loads code by name: the package's own stages, and classes in users' files."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from makelm.errors import UserError, suggest


def load_function(name: str) -> Callable[..., Any]:
    """The function named `module:function`."""
    module, _, attribute = name.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    return function


def load_plugin(path: Path, name: str) -> Any:
    specification = importlib.util.spec_from_file_location(f"makelm_plugin_{path.stem}", path)
    assert specification and specification.loader
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    # From the source: cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return getattr(module, name)


def defines(path: Path, name: str) -> None:
    """Check, without running it, that a user's file parses and defines `name`."""
    try:
        tree = ast.parse(path.read_bytes(), path)
    except SyntaxError as error:
        raise UserError(f"{path}:{error.lineno}: {error.msg}.") from None
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    if not names & {name, "*"}:
        raise UserError(f"{path} doesn't define '{name}'. {suggest(name, names)}")
