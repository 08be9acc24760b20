"""A corpus that every machine has: Python's language reference and its library's docstrings."""

import ast
import gc
import json
import re
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import write_text
from makelm.store.context import StepContext

# Tests, other people's packages, and parts that distributions ship separately or generate.
_SKIPPED = re.compile(
    r"tests?|idle_test|(site|dist)-packages|config-.*|_sysconfigdata.*|sitecustomize\.py"
    r"|idlelib|turtledemo|ensurepip|encodings|pydoc_data|__pycache__"
)
_MIN_WORDS = 8


def write_python_docs(context: StepContext) -> dict[str, Any]:
    texts = python_documents()
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    write_text(context.folder / "python-docs.jsonl", "".join(lines))
    return {"documents": len(texts), "bytes": sum(len(text.encode()) for text in texts)}


def python_documents() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    gc.disable()  # Syntax trees have no cycles, and searching them for some takes much of the time.
    try:
        texts = list(dict.fromkeys(filter(None, map(_prose, _documentation(library)))))
    finally:
        gc.enable()
    if not texts:
        raise UserError(f"{library} holds no Python sources. Use a corpus of your own, by 'path'.")
    return texts


def _documentation(library: Path) -> Iterator[str]:
    for node in ast.walk(_parse(library / "pydoc_data" / "topics.py")):
        if isinstance(node, ast.Dict):
            for topic in node.values:
                # Topics overlap, so they are cut at their underlined headings to be told apart.
                yield from re.split(r"\n(?=[^\n]+\n[*=~-]{4,}\n)", ast.literal_eval(topic))
    for path in _sources(library):
        yield from _docstrings(_parse(path))


def _sources(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _SKIPPED.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _sources(path)
        elif path.suffix == ".py":
            yield path


def _parse(path: Path) -> ast.Module:
    try:
        with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield ast.get_docstring(node) or ""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield from _docstrings(child)


def _prose(text: str) -> str:
    """The paragraphs that are mostly words, each on one line: no examples, tables or rules."""
    paragraphs = []
    for paragraph in re.split(r"\n\s*\n", text):
        words = re.sub(r"(?m)^\s*[*=~-]{4,}\s*$", "", paragraph).split()
        letters = sum(map(str.isalpha, paragraph))
        if words and words[0] != ">>>" and letters > 0.75 * sum(map(len, words)):
            paragraphs.append(" ".join(words))
    prose = "\n".join(paragraphs).encode(errors="ignore").decode()
    return prose if len(prose.split()) >= _MIN_WORDS else ""
