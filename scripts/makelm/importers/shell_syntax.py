"""Cuts a shell script into simple commands whose words are still unexpanded."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from makelm.errors import UserError
from makelm.importers.command_line import Word

_BLANK = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_REDIRECTION = re.compile(r"\d*(?:<<<|<<-?|&>>?|>>|[<>][&|]?)")
_SEPARATOR = re.compile(r";;|&&|\|\||\|&|[;&|()\n]")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "(": ")", "{": "}"}


@dataclass
class Command:
    joined_by: str = ";"
    """The operator before it."""
    words: list[Word] = field(default_factory=list)
    output: str | None = None
    """The word after `>`."""
    here_document: str | None = None


def closing(text: str, start: int) -> int:
    """The index after the quote or bracket that closes the one at `start`, or -1."""
    opener, at = text[start], start + 1
    while 0 <= at < len(text):
        char = text[at]
        if char == _CLOSERS[opener]:
            return at + 1
        if opener == "'":
            at += 1
        elif char == "\\":
            at += 2
        elif opener != "`" and text.startswith(("$(", "${"), at):
            at = closing(text, at + 1)
        elif opener in "({" and char in ("'", '"', "`", opener):
            at = closing(text, at)
        elif opener == "(" and char == "#" and text[at - 1].isspace():
            at = text.find("\n", at)
        else:
            at += 1
    return -1


def split_commands(path: Path, text: str, line: int = 1) -> list[Command]:
    commands, at = [Command()], 0
    redirection: str | None = None
    awaited: list[tuple[Command, str]] = []
    while at < len(text):
        command = commands[-1]
        in_test = [word.text for word in command.words if word.text in ("[[", "]]")][-1:] == ["[["]
        if match := _BLANK.match(text, at):
            end = match.end()
        elif in_test and (match := re.compile(r"&&|\|\||[<>()]").match(text, at)):
            end = match.end()
            command.words.append(Word(match[0], line))
        elif match := _REDIRECTION.match(text, at):
            end, redirection = match.end(), match[0]
        elif not text.startswith("((", at) and (match := _SEPARATOR.match(text, at)):
            end, redirection = match.end(), None
            if command.words or match[0] != "\n":
                commands.append(Command(match[0]))
            while match[0] == "\n" and awaited:
                owner, delimiter = awaited.pop(0)
                last = re.compile(rf"^\t*{re.escape(delimiter)}$\n?|\Z", re.M).search(text, end)
                assert last
                owner.here_document, end = text[end : last.start()], last.end()
        else:
            end = _word_end(text, at)
            if end < 0:
                raise UserError(f"{path}:{line}: a quote or bracket is never closed. Close it.")
            if redirection in ("<<", "<<-"):
                awaited.append((command, text[at:end].strip("'\"\\")))
            elif redirection == ">":
                command.output = text[at:end]
            elif not redirection:
                command.words.append(Word(text[at:end], line))
            redirection = None
        line += text.count("\n", at, end)
        at = end
    return commands


def _word_end(text: str, start: int) -> int:
    at = start
    while 0 <= at < len(text):
        char = text[at]
        if char == "\\":
            at += 2
        elif (
            char in "'\"`"
            or text[at - 1 : at + 1] in ("$(", "${", "=(")
            or (char == "(" and at == start)
        ):
            at = closing(text, at)
        elif char in " \t\n;&|()<>":
            break
        else:
            at += 1
    return min(at, len(text))
