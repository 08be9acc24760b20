"""Finds the training command in a shell script, and accounts for the script's other lines."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from makelm.errors import UserError
from makelm.importers.command_line import (
    Launch,
    Word,
    is_assignment,
    read_flags,
    read_launch,
    script_index,
)
from makelm.importers.options import JobFile, Options
from makelm.importers.secrets import SECRET, is_secret
from makelm.importers.shell import Script
from makelm.importers.values import spelled, unknown_parts

_PREPARING = ("source", ".", "module", "ml", "spack", "conda")
_ONLY_NAME = ("echo", "printf", "cat", "cp", "ls", "llio_transfer", "mkdir")


@dataclass(frozen=True)
class TrainingCommand:
    launch: Launch
    flags: Options


def read_training_command(
    file: JobFile, script: Script, name: str, variables: Options
) -> TrainingCommand:
    """The one command that runs the Python file `name`. Its environment goes to `variables`."""
    pattern = name.replace(".py", r"[\w-]*\.py")
    found = [
        (number, index)
        for number, words in enumerate(script.commands)
        if (index := script_index(words, pattern)) is not None and _program(words) not in _ONLY_NAME
    ]
    if not found:
        raise file.error(
            f"no command runs {name}. If another script does, put its lines into this one."
        )
    if len(found) > 1:
        lines = " and ".join(str(script.commands[number][0].line) for number, _ in found[:2])
        raise file.error(f"lines {lines} may both run {name}. Keep one, and import again.")
    number, index = found[0]
    words = script.commands[number]
    for part in (part for word in words for part in unknown_parts(word.text)):
        if line := script.doubtful_flags.get(part):
            raise UserError(
                f"{file.path}:{line}: whether this line changes the flags in {part} can't be told "
                "without running the script. Remove the condition or loop around it."
            )
    launch = read_launch(file, words[:index])
    for word in (*script.environments[number], *launch.variables):
        variable, _, value = word.text.partition("=")
        variables.add(variable, word.line, value)
    _leave_the_rest(file, script, words, {variable.name for variable in variables})
    return TrainingCommand(launch, read_flags(file, words[index + 1 :]))


def _program(words: list[Word]) -> str:
    first = next((word.text for word in words if not is_assignment(word.text)), "")
    return spelled(PurePosixPath(first.partition("=")[0]).name or first)


def _leave_the_rest(
    file: JobFile, script: Script, training: list[Word], exported: set[str]
) -> None:
    for words in script.commands:
        if words is training:
            continue
        program = _program(words)
        command = file.add(f"{program} ...", words[0].line, "")
        if program.startswith("--"):
            cause = "The line before lacks its backslash, or is a comment"
            command.leave(f"{cause}, so Bash never passed these flags.", matters=True)
        elif program in _PREPARING:
            command.leave("It prepares the old installation; what it sets is not read.")
        else:
            command.leave("Only the training command is read. Lines for each job go in `setup`.")
    for name, line in script.assigned.items():
        if name not in exported and (is_secret(name) or name not in script.scope.used):
            reason = SECRET if is_secret(name) else "The training command never gets it."
            file.add(name, line, "").leave(reason)
