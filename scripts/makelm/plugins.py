"""Loads code by name: the package's own stages, and classes in users' files."""

import ast
import builtins
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from makelm.errors import UserError, suggest

Names = tuple[str, ...]
"""The parts of a module's dotted name."""

# A study's folder may well hold a script of such a name, which no plug-in means by it.
_NEVER_BESIDE = {
    *sys.stdlib_module_names,
    *("makelm", "numpy", "torch", "transformers", "tokenizers", "datasets", "evaluate"),
}


class PluginError(UserError):
    """Raised within a user's file, though the cause may be another, such as a lack of memory."""


def load_function(name: str) -> Callable[..., Any]:
    """The function named `module:function`."""
    module, _, attribute = name.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    return function


def load_plugin(path: Path, name: str) -> Any:
    """The modules beside it are its own: `sys.path` stays as it is, so no library sees them."""
    modules = modules_beside(path)
    beside = _ModulesBeside(path) if modules else None
    with blaming([path, *modules]):
        try:
            if beside:
                beside.forget()
            package = beside.package if beside else None
            module = _execute(f"makelm_plugin_{path.stem}", path, beside, package)
        except ModuleNotFoundError as error:
            raise UserError(
                f"{path} needs the module '{error.name}'. Install it, or put it beside that file "
                "and name it in an import statement."
            ) from None
    return getattr(module, name)


@contextmanager
def blaming(files: Iterable[Path]) -> Iterator[None]:
    """Shows an error that passed through one of these users' files by its last line there."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        own = set(map(str, files))
        # A saved model's sources are named as if they lay within one file.
        frames = [
            frame
            for frame in extract_tb(error.__traceback__)
            if frame.filename in own or any(str(p) in own for p in Path(frame.filename).parents)
        ]
        if not frames:
            raise
        last = frames[-1]
        said = f"{last.filename}:{last.lineno}: {type(error).__name__}: {error}"
        raise PluginError(f"{said}\n    {last.line}") from error


def modules_beside(plugin: Path) -> list[Path]:
    """The files in the plug-in's folder that its import statements lead to, at any depth."""
    folder, found, pending = plugin.parent, set[Path](), [plugin]
    while pending:
        path = pending.pop()
        for names in _imported(path, path.relative_to(folder).parts[:-1]):
            sources = (_source(folder, names[:end]) for end in range(1, len(names) + 1))
            new = {source for source in sources if source} - found - {plugin}
            found |= new
            pending += new
    return sorted(found)


def _imported(path: Path, package: Names) -> Iterator[Names]:
    """Each name that may be a module. In `from a import b`, `b` may be one too."""
    for node in ast.walk(_parse(path)):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package) + 1:
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*start, *(node.module.split(".") if node.module else ()))
            yield from ((*module, alias.name) for alias in node.names)


def _source(folder: Path, names: Names) -> Path | None:
    if not names or names[0] in _NEVER_BESIDE:
        return None
    stem = folder.joinpath(*names)
    return next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)


class _ModulesBeside:
    """Stands in for `__import__` within a plug-in and its modules."""

    def __init__(self, plugin: Path) -> None:
        self._plugin, self.package = plugin, f"makelm_beside_{plugin.stem.replace('.', '_')}"
        self._keyed = modules_beside(plugin)

    def forget(self) -> None:
        """An earlier step of this process may have had another plug-in of the same name."""
        for name in [name for name in sys.modules if name.partition(".")[0] == self.package]:
            del sys.modules[name]

    def __call__(
        self, name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        written = tuple(name.split("."))
        if level:
            whole = importlib.util.resolve_name("." * level + name, scope["__package__"])
            written = tuple(whole.split(".")[1:])
        elif not self._holds(written[:1]):
            return builtins.__import__(name, scope, None, fromlist)
        module = self._load(written)
        for item in fromlist or ():
            if not hasattr(module, item) and self._holds((*written, item)):
                self._load((*written, item))
        return module if fromlist else self._load(written[:1])

    def _holds(self, names: Names) -> bool:
        stem = self._plugin.parent.joinpath(*names)
        return any(path.with_suffix("").is_relative_to(stem) for path in self._keyed)

    def _load(self, names: Names) -> ModuleType:
        name = ".".join((self.package, *names))
        parent = self._load(names[:-1]) if names else None
        if name not in sys.modules:
            if names and not self._holds(names):
                raise ModuleNotFoundError(f"No module named '{names[-1]}'", name=".".join(names))
            path = _source(self._plugin.parent, names)
            is_package = path is None or path.name == "__init__.py"
            module = _execute(name, path, self, name if is_package else name.rpartition(".")[0])
            if parent:
                setattr(parent, names[-1], module)
        return sys.modules[name]


def _execute(
    name: str, path: Path | None, beside: _ModulesBeside | None, package: str | None
) -> ModuleType:
    """Without `path`, an empty package."""
    module = sys.modules[name] = ModuleType(name)
    module.__package__ = package
    if beside:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": beside}
    if path:
        module.__file__ = str(path)
        try:
            # From the source: cached bytecode can miss an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return module


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path)
    except SyntaxError as error:
        raise UserError(f"{path}:{error.lineno or 1}: {error.msg}.") from None
    except ValueError as error:
        raise UserError(f"{path} is no Python source: {error}.") from None
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None


def defines(path: Path, name: str) -> None:
    """Check, without running it, that a user's file parses and defines `name`."""
    names = set()
    for node in ast.walk(_parse(path)):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    if not names & {name, "*"}:
        raise UserError(f"{path} doesn't define '{name}'. {suggest(name, names)}")
