"""The `report` section. It enters the key of no step but the report."""

from makelm.study.settings import Settings


class Report(Settings):
    title: str | None = None
    """A heading for the results."""
