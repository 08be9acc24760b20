"""Reproducible language-model benchmarks from one YAML file."""

import importlib
from typing import TYPE_CHECKING, Any

from makelm.errors import UserError
from makelm.version import __version__

if TYPE_CHECKING:
    from makelm.metrics.metric import Metric
    from makelm.own_code.base import Benchmark, Objective
    from makelm.results.api import Results, load_results

__all__ = [
    "Benchmark",
    "Metric",
    "Objective",
    "Results",
    "UserError",
    "__version__",
    "load_results",
]

# Loaded on first use, since every command and worker imports this module.
_HOMES = {
    "Benchmark": "own_code.base",
    "Metric": "metrics.metric",
    "Objective": "own_code.base",
    "Results": "results.api",
    "load_results": "results.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'makelm' has no attribute '{name}'")
    return getattr(importlib.import_module(f"makelm.{_HOMES[name]}"), name)
