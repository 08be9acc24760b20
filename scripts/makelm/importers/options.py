"""A job file's settings, each with a record of what became of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Generic, TypeVar

from makelm.config.document import Address, Document
from makelm.errors import UserError

T = TypeVar("T")


@dataclass(eq=False)
class Option:
    """One setting. With neither targets nor a reason, it is reported as unknown."""

    name: str
    raw: Any
    line: int | None
    """None for a default of the tool."""
    targets: list[str] = field(default_factory=list)
    reason: str | None = None
    matters: bool = False
    """Whether leaving it out can change results."""

    def leave(self, reason: str, *, matters: bool = False) -> None:
        self.reason, self.matters = reason, matters


@dataclass(frozen=True)
class Value(Generic[T]):
    value: T
    origins: tuple[Option, ...] = ()

    @property
    def given(self) -> bool:
        return any(origin.line for origin in self.origins)

    def leave(self, reason: str, *, matters: bool = False) -> None:
        for origin in self.origins:
            origin.leave(reason, matters=matters)


def derived(value: T, *sources: Value[Any] | None) -> Value[T]:
    """A value that was worked out from others."""
    return Value(value, tuple(origin for source in sources if source for origin in source.origins))


@dataclass
class JobFile:
    path: Path
    options: list[Option] = field(default_factory=list)

    def add(self, name: str, line: int, raw: Any = None) -> Option:
        self.options.append(Option(name, raw, line))
        return self.options[-1]

    def place(self, origins: Iterable[Option] = ()) -> str:
        given = [origin for origin in dict.fromkeys(origins) if origin.line]
        if not given:
            return str(self.path)
        return f"{self.path}:{given[0].line}: {', '.join(origin.name for origin in given)}"

    def error(self, message: str, *values: Value[Any] | None) -> UserError:
        return UserError(f"{self.place(derived(None, *values).origins)}: {message}")


def _key(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


class Options:
    """Settings that share a namespace, such as one program's flags. Case, `-` and `_` are free."""

    def __init__(self, file: JobFile) -> None:
        self.file = file
        self._by_key: dict[str, Option] = {}

    @classmethod
    def of(
        cls, file: JobFile, document: Document, root: Address = (), *, without: Address = ()
    ) -> "Options":
        """The values under `root` by dotted name, less those under `without`. A list is one."""
        options, data = cls(file), document.data
        for part in root:
            data = data[part]  # type: ignore[index]
        for address, raw in _leaves(data, ()):
            full = (*root, *address)
            if not without or address[: len(without)] != without:
                options.add(dotted(full), document.lines[full], raw, key=dotted(address))
        return options

    def __iter__(self) -> Iterator[Option]:
        return iter(self._by_key.values())

    def add(self, name: str, line: int, raw: Any, *, key: str | None = None) -> Option:
        if earlier := self._by_key.get(_key(key or name)):
            earlier.leave(f"It is set again on line {line}, and the last value counts.")
        self._by_key[_key(key or name)] = option = self.file.add(name, line, raw)
        return option

    def expand(self, name: str) -> None:
        """Take a setting off the record, because its parts go on it one by one."""
        if option := self._by_key.pop(_key(name), None):
            self.file.options.remove(option)

    def get(self, names: str, read: Callable[[Any], T]) -> Value[T] | None:
        """`names` are a setting's spellings, separated by spaces. An empty one is absent."""
        for name in names.split():
            option = self._by_key.get(_key(name))
            if option and option.raw not in (None, ""):
                try:
                    return Value(read(option.raw), (option,))
                except ValueError as error:
                    end = "" if str(error).endswith((".", "?")) else "."
                    raise UserError(f"{self.file.place([option])}: {error}{end}") from None
        return None

    def get_or(self, names: str, read: Callable[[Any], T], default: T) -> Value[T]:
        return self.get(names, read) or Value(default, (Option(names.split()[0], default, None),))

    def require(self, names: str, read: Callable[[Any], T]) -> Value[T]:
        if value := self.get(names, read):
            return value
        raise self.file.error(f"{names.split()[0]} is missing, and has no default. Add it.")

    def leave(self, reasons: Mapping[str, str], *, matters: bool = False) -> None:
        """Give a reason to each setting that is still open. Keys are names or globs."""
        for names, reason in reasons.items():
            patterns = [_key(name) for name in names.split()]
            for key, option in self._by_key.items():
                is_open = not (option.targets or option.reason or option.raw in (None, ""))
                if is_open and any(fnmatchcase(key, pattern) for pattern in patterns):
                    option.leave(reason, matters=matters)


def dotted(address: Address) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in address)
    return "".join(parts).removeprefix(".")


def _leaves(data: Any, address: Address) -> Iterator[tuple[Address, Any]]:
    if isinstance(data, dict) and data:
        for name, value in data.items():
            yield from _leaves(value, (*address, name))
    elif address:
        yield address, None if data in ({}, []) else data
