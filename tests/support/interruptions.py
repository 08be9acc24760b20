"""Breaks off a training run in this process, to see what a resumed one gives."""

from unittest import mock

import pytest

from makelm.training.engine import Engine


class _Cut(Exception):
    pass


def run_with_a_break(project, after):
    """Fail after so many updates, run again, and return how many updates the second run made."""
    update, calls = Engine.update, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == after + 1:
            raise _Cut
        return update(*arguments)

    with mock.patch.object(Engine, "update", counted):
        with pytest.raises(_Cut):
            project.run()
        project.run()
    return len(calls) - after - 1


def weight_files(folder):
    files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}
    assert files
    return files
