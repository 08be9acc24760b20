"""The `tracking` section. It enters no key."""

from makelm.study.settings import Settings


class Tracking(Settings):
    """With nothing set, nothing is sent anywhere."""
