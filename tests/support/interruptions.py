"""Breaks off a training run in this process, to see what a resumed one gives."""

from unittest import mock

import pytest

from makelm.training.engine import Engine


class _Cut(Exception):
    pass


def count_updates(project, limit=None):
    """Run the study, and return how many updates it made. One beyond `limit` fails."""
    update, calls = Engine.update, []

    def counted(*arguments, **options):
        if len(calls) == limit:
            raise _Cut
        calls.append(None)
        return update(*arguments, **options)

    with mock.patch.object(Engine, "update", counted):
        project.run()
    return len(calls)


def fail_after(project, updates):
    with pytest.raises(_Cut):
        count_updates(project, updates)


def run_with_a_break(project, after):
    """Fail after so many updates, run again, and return how many updates the second run made."""
    fail_after(project, after)
    return count_updates(project)


def weight_files(folder):
    files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}
    assert files
    return files
