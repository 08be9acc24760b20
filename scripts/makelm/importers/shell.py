"""Follows a shell script's variables and plain conditions, to learn the commands it would run."""

import operator
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from makelm.errors import UserError
from makelm.importers.command_line import Word
from makelm.importers.shell_expansion import MAX_CHARACTERS, Scope
from makelm.importers.shell_syntax import Command, split_commands
from makelm.importers.values import unknown, unknown_parts

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL | re.ASCII)
_DECLARATIONS = ("export", "readonly", "declare", "typeset", "local")
# The words after a keyword that are no command: `case WORD in`, `function NAME`.
_HEAD_WORDS = {"case": 2, "function": 1}
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
Truth = bool | None
"""None where only running the script would tell."""


@dataclass
class _Block:
    runs: Truth
    taken: Truth = False
    """Whether an earlier branch ran."""
    subject: str | None = None
    """For `case`: the word to match."""
    patterns: list[str] | None = None
    """For `case`: a branch's patterns, while they are being read."""

    def enter(self, condition: Truth) -> None:
        self.runs = _all(_not(self.taken), condition)
        self.taken = _not(_all(_not(self.taken), _not(condition)))


@dataclass
class Script:
    path: Path
    scope: Scope = field(default_factory=Scope)
    commands: list[list[Word]] = field(default_factory=list)
    """Those that may run, expanded, each after its own `NAME=value` words."""
    environments: list[list[Word]] = field(default_factory=list)
    """For each command, the variables exported by then, as `NAME=value`."""
    files: dict[str, str] = field(default_factory=dict)
    """What the script writes from here-documents, by path."""
    doubtful_flags: dict[str, int] = field(default_factory=dict)
    """Variables that gain or lose flags under a condition that is unknown, with its line."""
    assigned: dict[str, int] = field(default_factory=dict)
    """Each variable that the script sets, with the last line that does."""
    _exported: dict[str, int] = field(default_factory=dict)
    _blocks: list[_Block] = field(default_factory=list)
    _status: Truth = True
    _ended: bool = False

    def read(self, text: str, line: int = 1) -> None:
        try:
            for command in split_commands(self.path, text, line):
                line = command.words[0].line if command.words else line
                self._follow(command)
        except (OverflowError, RecursionError, MemoryError):
            limit = f"{MAX_CHARACTERS:,} characters"
            message = f"this nests too deeply, or expands to over {limit}. Simplify it."
            raise UserError(f"{self.path}:{line}: {message}") from None

    def run(self, words: list[Word]) -> None:
        """Follow one command that needs no shell, and whose words are taken as they are."""
        quoted = [Word(shlex.quote(word.text), word.line) for word in words]
        self._follow(Command(words=quoted))

    def _follow(self, command: Command) -> None:
        words = list(command.words)
        if self._blocks and self._blocks[-1].subject is not None:
            self._turn_case(self._blocks[-1], command.joined_by)
        while words and self._steer(words[0].text):
            keyword = words.pop(0).text
            if keyword == "case" and words:
                self._blocks[-1] = _Block(False, False, self.scope.whole(words[0].text), [])
            if keyword in ("for", "select") and words:
                self.scope.variables.pop(words[0].text, None)
                return
            del words[: _HEAD_WORDS.get(keyword, 0)]
        if self._blocks and (patterns := self._blocks[-1].patterns) is not None:
            patterns += [self.scope.whole(word.text) for word in words]
            return
        runs = _all(not self._ended, *(block.runs for block in self._blocks))
        before, chained = self._status, command.joined_by in ("&&", "||")
        if chained:
            runs = _all(runs, before if command.joined_by == "&&" else _not(before))
        if words and runs is not False:
            status = self._run(command, words, certain=bool(runs))
            self._status = None if chained and before is None else status

    def _turn_case(self, block: _Block, separator: str) -> None:
        if separator == ";;":
            block.patterns = []
        elif separator == ")" and block.patterns is not None:
            subject, patterns, block.patterns = block.subject or "", block.patterns, None
            is_open = "*" not in patterns and unknown_parts(subject + "".join(patterns))
            block.enter(None if is_open else any(fnmatchcase(subject, one) for one in patterns))

    def _steer(self, keyword: str) -> bool:
        """Act on a word that opens, turns or closes a block, and say whether it is one."""
        if keyword == "if":
            self._blocks.append(_Block(True))
        elif keyword in ("for", "select", "while", "until", "case", "{"):
            # Loops and functions are passed once, with what they set left unknown.
            self._blocks.append(_Block(None))
        elif keyword in ("then", "elif", "else") and self._blocks:
            self._blocks[-1].runs = _not(self._blocks[-1].taken)
            if keyword == "then":
                self._blocks[-1].enter(self._status)
        elif keyword in ("fi", "done", "esac", "}"):
            del self._blocks[-1:]
        else:
            return keyword in ("do", "function")
        return True

    def _run(self, command: Command, words: list[Word], *, certain: bool) -> Truth:
        first, line = words[0].text, words[0].line
        if first in _DECLARATIONS or all(_ASSIGNMENT.match(word.text) for word in words):
            for word in words:
                self._assign(word, certain=certain)
                name = word.text.partition("=")[0].removesuffix("+")
                if first == "export" and word is not words[0] and name.isidentifier():
                    self._exported[name] = word.line
            return True
        if first.startswith("(("):
            for name in re.findall(r"(\w+) *(?:\+\+|--|[-+*/]?=(?!=))", first):
                self.scope.variables[name] = [unknown(f"${name}")]
            return None
        fields = self._expand(words)
        name, *rest = [word.text for word in fields] or [":"]
        if name in ("[", "[[", "test"):
            return _test(rest if name == "test" else rest[:-1])
        if name == "eval":
            self.read(" ".join(rest), line)
        elif PurePosixPath(name).name in ("bash", "sh") and rest[1:] and rest[0] in ("-c", "-lc"):
            self.read(rest[1], fields[2].line)
        elif name == "unset":
            for variable in rest:
                self._assign(Word(f"{variable}=", line), certain=certain)
        elif name == "exit":
            self._ended = certain
        elif name in ("read", "let"):
            for variable in (match[0] for word in rest if (match := re.match(r"\w+", word))):
                self.scope.variables[variable] = [unknown(f"${variable}")]
        elif name not in (":", "true", "false"):
            self._record(command, fields)
            # In a condition its outcome is open. In a chain it is taken to succeed.
            return None if self._blocks and self._blocks[-1].runs else True
        return name != "false"

    def _record(self, command: Command, fields: list[Word]) -> None:
        if command.output and command.here_document is not None:
            content = self.scope.whole(command.here_document, quoted=True)
            self.files[self.scope.whole(command.output)] = content
        self.commands.append(fields)
        values = {name: self.scope.variables.get(name) for name in self._exported}
        self.environments.append(
            [
                Word(f"{name}={(values[name] or [unknown(name)])[0]}", line)
                for name, line in self._exported.items()
            ]
        )

    def _expand(self, words: list[Word]) -> list[Word]:
        fields: list[Word] = []
        is_prefix = True
        for word in words:
            is_prefix = is_prefix and bool(_ASSIGNMENT.match(word.text))
            texts = [self.scope.whole(word.text)] if is_prefix else self.scope.fields(word.text)
            fields += [Word(text, word.line) for text in texts]
        return fields

    def _assign(self, word: Word, *, certain: bool) -> None:
        if not (match := _ASSIGNMENT.match(word.text)):
            return
        name, appends, written = match.groups()
        old = self.scope.variables.get(name, [])
        if written.startswith("(") and written.endswith(")"):
            lines = split_commands(self.path, written[1:-1], word.line)
            items = [item for line in lines for item in line.words]
            new = old * bool(appends) + [f for item in items for f in self.scope.fields(item.text)]
        else:
            new = ["".join(old[:1]) * bool(appends) + self.scope.whole(written)]
        if sum(map(len, new)) > MAX_CHARACTERS:
            raise OverflowError
        if not certain and new != old:
            if any("--" in item for item in (*old, *new)):
                self.doubtful_flags[f"${name}"] = word.line
            new = [unknown(f"${name}")]
        self.scope.variables[name], self.assigned[name] = new, word.line


def _not(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _all(*truths: Truth) -> Truth:
    return False if False in truths else None if None in truths else True


def _test(words: list[str]) -> Truth:
    if words[:1] == ["!"]:
        return _not(_test(words[1:]))
    if any(map(unknown_parts, words)):
        return None
    match words:
        case [] | ["-z" | "-n"]:
            return words == ["-z"] or None
        case ["-z" | "-n" as kind, value]:
            return bool(value) == (kind == "-n")
        case [left, "=" | "==" | "!=" as kind, right] if not re.search(r"[*?\[]", right):
            return (left == right) == (kind != "!=")
        case [left, kind, right] if kind in _COMPARISONS and (left + right).isdecimal():
            return _COMPARISONS[kind](int(left or 0), int(right or 0))
    return None
