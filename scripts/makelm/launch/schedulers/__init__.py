"""Slurm and PJM. Each module has `SUBMIT`, `QUERY` and `CANCEL`, the names of its programs, and
the functions `live`, `cancel` and `user_has_jobs`."""

from makelm.launch.schedulers import pjm, slurm

SCHEDULERS = {"slurm": slurm, "pjm": pjm}
