"""Tells the steps that really ran from those that were reused."""

from unittest import mock

from makelm.cli.main import main
from makelm.store.execute import Executor

MODEL_KINDS = {"mlm", "clm", "vae", "glue_trial", "sft_trial", "ni_trial"}


class Killed(BaseException):
    """Stands for SIGKILL: no `except Exception` sees it."""


def computed(project, redo=(), *, killed_at=None):
    """Run the study, and return the kinds of the steps whose functions were called."""
    call, kinds = Executor._call, []

    def noted(executor, step, *arguments):
        if step.kind.name == killed_at:
            raise Killed
        kinds.append(step.kind.name)
        return call(executor, step, *arguments)

    with mock.patch.object(Executor, "_call", noted):
        project.run(redo)
    return [kind for kind in kinds if kind != "report"]


def trained(project):
    return [kind for kind in computed(project) if kind in MODEL_KINDS]


def scores(project):
    """The rows of runs.csv, but for their keys."""
    return [{name: row[name] for name in row.keys() - {"key"}} for row in project.rows()]


def say(project, capsys, name, *arguments):
    """What a command prints, run in this process."""
    capsys.readouterr()
    assert main(project.command(name, *arguments)[3:]) == 0
    return capsys.readouterr().out
