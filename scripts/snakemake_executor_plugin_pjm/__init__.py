"""Snakemake finds executors by the names of top-level packages. This one is `executor: pjm`."""

from makelm.launch.snakemake.pjm_executor import Executor, common_settings

__all__ = ["Executor", "common_settings"]
