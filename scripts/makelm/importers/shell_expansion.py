"""Expands a shell word as Bash would, but runs nothing and reads no environment."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from makelm.importers.secrets import is_secret
from makelm.importers.shell_syntax import closing
from makelm.importers.values import unknown, unknown_parts

MAX_CHARACTERS = 1_000_000

_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]", re.ASCII)
_PARAMETER = re.compile(r"(\w+|[@*])(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|)(.*)", re.DOTALL)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: int(base ** min(power, 64)),
}
_BREAK = "\ue002"
"""Stands between two fields of an expanded word."""
_QUOTED = "\ue003"
"""Keeps an empty field that was quoted."""


@dataclass
class Scope:
    variables: dict[str, list[str]] = field(default_factory=dict)
    """A plain variable is a list of one."""
    used: set[str] = field(default_factory=set)

    def fields(self, word: str) -> list[str]:
        parts = self._expand(word, quoted=False, split=True).split(_BREAK)
        return [part.replace(_QUOTED, "") for part in parts if part]

    def whole(self, word: str, *, quoted: bool = False) -> str:
        """As on the right of an assignment. With `quoted`, as in a here-document."""
        expanded = self._expand(word, quoted=quoted, split=False)
        return expanded.replace(_BREAK, " ").replace(_QUOTED, "")

    def arithmetic(self, expression: str) -> str:
        try:
            return str(self._evaluate(ast.parse(self.whole(expression).strip(), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            return unknown("$((...))")

    def _evaluate(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return int(self._parameter(name))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._evaluate(operand)
            case ast.BinOp(left=left, op=op, right=right):
                result = _OPERATORS[type(op)](self._evaluate(left), self._evaluate(right))
                if abs(result) < 2**63:
                    return result
        raise ValueError

    def _expand(self, word: str, *, quoted: bool, split: bool) -> str:
        pieces, at, size = [], 0, 0
        while at < len(word):
            char, end = word[at], at + 1
            if char == "\\" and end < len(word):
                stays = quoted and word[end] not in '$`"\\\n'
                piece, end = "\\" * stays + word[end].replace("\n", ""), end + 1
            elif char in "'\"" and not quoted and closing(word, at) > 0:
                end = closing(word, at)
                inner = word[at + 1 : end - 1]
                piece = inner if char == "'" else self._expand(inner, quoted=True, split=False)
                piece += _QUOTED * ("@" not in inner)
            elif char in "$`":
                piece, end = self._substitute(word, at)
                piece = re.sub(r"[ \t\n]+", _BREAK, piece) if split else piece
            else:
                piece = char
            pieces.append(piece)
            at, size = end, size + len(piece)
            if size > MAX_CHARACTERS:
                raise OverflowError
        return "".join(pieces)

    def _substitute(self, word: str, at: int) -> tuple[str, int]:
        if word[at] == "$" and (name := _NAME.match(word, at + 1)):
            return self._parameter(name[0]), name.end()
        start = at if word[at] == "`" else at + 1
        end = closing(word, start) if word[start : start + 1] in ("`", "(", "{") else -1
        if end < 0:
            return word[at], at + 1
        inner = word[start + 1 : end - 1]
        if word[start] == "{":
            return self._parameter(inner), end
        if inner.startswith("(") and inner.endswith(")"):
            return self.arithmetic(inner), end
        if inner.startswith("expr "):
            return self.arithmetic(inner.removeprefix("expr ")), end
        return unknown("$(...)"), end

    def _parameter(self, written: str) -> str:
        match = _PARAMETER.fullmatch(written)
        if not match or (match[4] and not match[3]):
            return unknown("${...}")
        name, index, operation, operand = match.groups()
        if name in ("@", "*") and not operation:
            return ""
        self.used.add(name)
        items = self.variables.get(name)
        # A count such as MAX_TOKEN only has a secret's name.
        if is_secret(name) and not re.fullmatch(r"\d{1,13}", "".join(items or [])):
            return unknown(f"${name}")
        if items is not None and index not in ("@", "*"):
            position = self.arithmetic(index or "0")
            items = items[int(position) :][:1] if position.isdigit() else [position]
        value = None if items is None else _BREAK.join(items)
        is_set = bool(value) if operation.startswith(":") else value is not None
        if operation.endswith("+"):
            return self.whole(operand) if is_set else ""
        if operation.endswith(("-", "=")) and not is_set:
            value = self.whole(operand)
            if operation.endswith("="):
                self.variables[name] = [value]
        if value is None:
            return unknown(f"${name}")
        if operation.startswith(("#", "%")):
            return _trimmed(value, operation, self.whole(operand))
        return value


def _trimmed(value: str, operation: str, pattern: str) -> str:
    """`${name#pattern}` and its kin."""
    if unknown_parts(value + pattern) or len(value) > 4096:
        return unknown("${...}")
    sizes = range(len(value) + 1)
    for size in reversed(sizes) if len(operation) == 2 else sizes:
        cut = size if operation[0] == "#" else len(value) - size
        dropped, kept = value[:cut], value[cut:]
        if operation[0] == "%":
            dropped, kept = kept, dropped
        if fnmatchcase(dropped, pattern):
            return kept
    return value
