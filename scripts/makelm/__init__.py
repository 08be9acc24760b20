"""Reproducible language-model benchmarks from one YAML file."""

from makelm.errors import UserError

__all__ = ["UserError", "__version__"]
__version__ = "0.1.0"
