"""Lists the package's step types, for tests that must cover them all."""

from makelm.planning import step_types as registered


def step_types():
    return set(registered.step_types().values())
