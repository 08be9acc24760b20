"""Splits a command into its launcher, its script and the script's flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.values import Words, count, is_all_unknown, spelled, text

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_LAUNCHER = re.compile(
    r"python[\d.]*|torchrun|torch\.distributed\.\w+|deepspeed|mpirun|mpiexec|env|-[mux]"
)
_LAUNCHING = "makelm starts the processes itself."


@dataclass(frozen=True)
class Word:
    text: str
    line: int


@dataclass(frozen=True)
class Launch:
    programs: frozenset[str]
    """The names of the launchers before the script."""
    nodes: Value[int] | None
    per_node: Value[int] | None
    total: Value[int] | None
    """MPI's count of processes."""
    variables: list[Word]
    """Assignments for the script's environment, as `NAME=value`."""


def script_index(words: Sequence[Word], pattern: str) -> int | None:
    names = (PurePosixPath(word.text).name for word in words)
    return next((at for at, name in enumerate(names) if re.fullmatch(pattern, name)), None)


def is_assignment(word: str) -> bool:
    return bool(re.match(r"[A-Za-z_]\w*=", word, re.ASCII))


def read_flags(file: JobFile, words: Sequence[Word]) -> Options:
    """`--name value ...` and `--name=value`. A repeated flag has its last value."""
    flags, current = Options(file), None
    for word in words:
        name, equals, value = word.text.partition("=")
        if _FLAG.fullmatch(name):
            current = flags.add(name, word.line, Words([value] if equals else []))
        elif is_all_unknown(word.text):
            file.add(spelled(word.text), word.line, word.text).leave(
                "The script gives it no value that can be read. If it held flags, add their "
                "settings to the study.",
                matters=True,
            )
            if current:
                current.raw.append(word.text)
        elif current:
            current.raw.append(word.text)
        else:
            stray = file.add("a word before the first flag", word.line, word.text)
            stray.leave("It belongs to no flag.", matters=True)
    return flags


def read_launch(file: JobFile, words: Sequence[Word]) -> Launch:
    """The words before the script: torchrun, torch.distributed.launch, deepspeed or MPI."""
    flags, programs, variables = Options(file), set(), []
    waiting = None
    for word in words:
        name, equals, value = word.text.partition("=")
        program = PurePosixPath(word.text).name
        if _FLAG.fullmatch(name) and name not in ("-m", "-u", "-x"):
            flag = flags.add(name, word.line, Words([value] if equals else []))
            waiting = None if equals else flag
            continue
        if is_assignment(word.text) and not waiting:
            variables.append(word)
        elif _LAUNCHER.fullmatch(program):
            programs.add(program)
        elif waiting:
            waiting.raw.append(word.text)
        else:
            wrapper = file.add(spelled(program), word.line, word.text)
            wrapper.leave("It stands before the script, and makelm starts that itself.")
        waiting = None
    per_node = flags.get("--nproc_per_node --num_gpus -npernode -ppn", _processes)
    nodes = flags.get("--nnodes --num_nodes", count)
    if hosts := flags.get("--include", lambda raw: text(raw).split("@")):
        cards = [len(host.partition(":")[2].split(",")) for host in hosts.value if ":" in host]
        nodes = derived(len(hosts.value), hosts)
        per_node = derived(cards[0], hosts) if cards else None
    total = flags.get("-n -np --num_processes", count)
    flags.leave({"*": _LAUNCHING})
    return Launch(
        frozenset(programs), nodes, per_node if per_node and per_node.value else None, total,
        variables,
    )  # fmt: skip


def _processes(raw: object) -> int:
    """0 where the launcher counts the devices."""
    return 0 if text(raw) in ("auto", "gpu") else count(raw)
