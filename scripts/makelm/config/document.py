"""Reads and writes YAML. A document remembers each value's line, so that errors can point at it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from makelm.errors import UserError
from makelm.text_encoding import decode_unicode

_PLACEHOLDER = re.compile(r"FILL_IN(?:[ :]+(.*))?", re.DOTALL)
Address = tuple[str | int, ...]

MAX_BYTES = 4 * 1024**2
MAX_VALUES = 200_000
MAX_DEPTH = 30
MAX_CHARACTERS = 4 * MAX_BYTES
_TOO_LARGE = (
    f"over {MAX_VALUES:,} keys and values, {MAX_DEPTH} levels or {MAX_CHARACTERS // 1024**2} MB, "
    "with aliases expanded. Simplify the file."
)

_SCALARS = (
    # YAML 1.2 rather than PyYAML's 1.1, where 1e-3 is text, 010 is 8 and 1:30 is 90.
    (re.compile(r"~|null|Null|NULL|"), lambda text: None),
    (re.compile(r"true|True|TRUE"), lambda text: True),
    (re.compile(r"false|False|FALSE"), lambda text: False),
    (re.compile(r"[-+]?(0|[1-9]\d{0,18}|[1-9]\d{0,2}(_\d{3})+)"), int),
    (re.compile(r"[-+]?(\d*\.\d+|\d+\.|\d{1,18}(?=[eE]))([eE][-+]?\d{1,2})?"), float),
)
# PyYAML leaves text such as 1e5 bare, which YAML 1.2 reads as a number.
_LIKE_A_NUMBER = re.compile(r"[-+.\d][-+.\d_eE]*")


def placeholder(wanted: str) -> str:
    return f"FILL_IN {wanted}"


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and bool(_PLACEHOLDER.fullmatch(value))


def find_placeholders(
    value: Any, address: tuple[str | int, ...] = ()
) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """The address of each placeholder, and what is expected there."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_placeholders(item, (*address, key))
    elif isinstance(value, str) and (match := _PLACEHOLDER.fullmatch(value)):
        yield address, match[1] or "a value"


@dataclass(frozen=True)
class Document:
    path: Path
    data: dict[str, Any]
    lines: dict[Address, int]
    spellings: dict[Address, str] = field(default_factory=dict, kw_only=True)
    """Numbers that Python would spell otherwise, such as 1e5 and 1.10, as they are written."""

    def place(self, address: Address) -> str:
        """`file:line: dotted.address`, at the nearest line that the file has."""
        known = address
        while known and known not in self.lines:
            known = known[:-1]
        shown = str(self.path).removeprefix(f"{Path.cwd()}/")
        line = f":{self.lines[known]}" if known else ""
        dotted = ".".join(str(part) for part in address if isinstance(part, str))
        return f"{shown}{line}: {dotted}" if dotted else f"{shown}{line}"

    def error(self, address: Address, message: str) -> UserError:
        return UserError(f"{self.place(address)}: {message}")

    def resolve(self, written: str) -> Path:
        """A path as the file gives it: `~` is home, and a relative one starts at the file."""
        try:
            return (self.path.parent / Path(written).expanduser()).resolve()
        except (RuntimeError, ValueError) as error:
            raise UserError(f"'{written}' is not a usable path: {error}") from None


def read_document(path: Path) -> Document:
    path = path.absolute()
    document = parse_document(path, read_small_file(path))
    if open_places := [
        f"{document.place(address)}: {wanted}"
        for address, wanted in find_placeholders(document.data)
    ]:
        raise UserError("\n".join(["replace each FILL_IN with a value:", *open_places]))
    return document


def parse_document(path: Path, text: str) -> Document:
    _check_size(path, text)
    try:
        root = _compose(path, text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ""
        if (at := text.find("\N{NO-BREAK SPACE}")) >= 0:
            number = text.count("\n", 0, at) + 1
            hint = f" Line {number} has a no-break space: type a plain one."
        raise UserError(f"{path}:{line}: not valid YAML: {error.problem}.{hint}") from None
    except RecursionError:
        raise UserError(f"{path}: {_TOO_LARGE}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML: {error}") from None
    reader = _Reader(path)
    data = {} if root is None else reader.read(root, ())
    if not isinstance(data, dict):
        raise UserError(f"{path}: expected lines of the form 'key: value'.")
    return Document(path, data, reader.lines, spellings=reader.spellings)


def _check_size(path: Path, text: str) -> None:
    """With libyaml, since Python's parser would take minutes to reach the limits."""
    depth = num_values = 0
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            num_values += isinstance(event, yaml.NodeEvent)
            if num_values > MAX_VALUES or depth > MAX_DEPTH:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise UserError(f"{path}:{line}: {_TOO_LARGE}")
    except yaml.YAMLError as error:
        # Other faults are left to Python's parser, which words them better.
        if "nesting depth" in str(error):
            raise UserError(f"{path}: {_TOO_LARGE}") from None


class _TabsAsSpaces(yaml.BaseLoader):
    """Lets a tab separate words. Within a value it stays a tab."""

    def peek(self, index: int = 0) -> str:
        char: str = super().peek(index)
        return " " if char == "\t" else char


def _compose(path: Path, text: str) -> yaml.Node | None:
    try:
        return yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.scanner.ScannerError:
        if "\t" not in text:
            raise
    tabbed = re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)
    if tabbed and re.search(r"^ [ \t]*[^\s#]", text, re.MULTILINE):
        line = text.count("\n", 0, tabbed.start()) + 1
        hint = "Indent with spaces, not tabs."
        raise UserError(f"{path}:{line}: tabs and spaces mix, so the nesting is unclear. {hint}")
    text = re.sub(r"^\t+", lambda tabs: tabs[0].expandtabs(), text, flags=re.MULTILINE)
    return yaml.compose(text, Loader=_TabsAsSpaces)


def read_small_file(path: Path) -> str:
    try:
        with path.open("rb") as handle:
            raw = handle.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Give the path of a YAML file.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path}: over {MAX_BYTES // 1024**2} MB, too large for a settings file.")
    return decode_unicode(path, raw)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Address, int] = {}
        self.spellings: dict[Address, str] = {}
        self.num_values = self.num_characters = 0

    def fail(self, node: yaml.Node, message: str) -> UserError:
        return UserError(f"{self.path}:{node.start_mark.line + 1}: {message}")

    def count(self, node: yaml.Node, depth: int) -> None:
        self.num_values += 1
        self.num_characters += len(node.value)
        if (
            self.num_values > MAX_VALUES
            or self.num_characters > MAX_CHARACTERS
            or depth > MAX_DEPTH
        ):
            raise self.fail(node, _TOO_LARGE)

    def read(self, node: yaml.Node, address: Address, depth: int = 0) -> Any:
        self.count(node, depth)
        self.lines.setdefault(address, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self.read(item, (*address, index), depth + 1) for index, item in items]
        if isinstance(node, yaml.MappingNode):
            return self.read_mapping(node, address, depth + 1)
        if isinstance(node, yaml.ScalarNode) and not node.style:
            for pattern, convert in _SCALARS:
                if pattern.fullmatch(node.value):
                    value = convert(node.value)
                    if convert in (int, float) and str(value) != node.value:
                        self.spellings.setdefault(address, node.value)
                    return value
        try:
            # JSON spells some characters as two halves, which PyYAML leaves apart.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self.fail(node, "a \\u escape spells half of a character. Remove it.") from None

    def read_mapping(self, node: yaml.Node, address: Address, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merges: list[yaml.Node] = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.fail(key, "a key must be a plain name.")
            self.count(key, depth)
            if key.value == "<<":
                merges += value.value if isinstance(value, yaml.SequenceNode) else [value]
                continue
            if key.value in mapping:
                first = self.lines[(*address, key.value)]
                raise self.fail(key, f"'{key.value}' is already set on line {first}. Keep one.")
            self.lines.setdefault((*address, key.value), key.start_mark.line + 1)
            mapping[key.value] = self.read(value, (*address, key.value), depth)
        for merge in merges:
            inherited = self.read(merge, address, depth)
            if not isinstance(inherited, dict):
                raise self.fail(merge, "'<<' takes a group of settings.")
            mapping = inherited | mapping
        return mapping


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _LIKE_A_NUMBER.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_items(self, items: list[Any]) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict | list) for item in items)
        # A placeholder gets a line of its own.
        in_one_line = is_flat and not any(find_placeholders(items))
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=in_one_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def to_yaml(data: dict[str, Any], width: int = 10_000) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=width)
