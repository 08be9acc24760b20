"""Refuses, at planning, the ways of spreading a step over processes that can't work."""

from makelm.study.resources import Resources
from makelm.study.steps import Step


def check_parallelism(step: Step, resources: Resources) -> None:
    """Raise `UserError` if this step can't run with these resources."""
