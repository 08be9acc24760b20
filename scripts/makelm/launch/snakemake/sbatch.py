"""Submits a job of Snakemake's with the options of its Slurm plugin.

The plugin's own submission refuses GPU types such as `v100-32`, warns of each job without `--mem`,
and drops what a site's filter prints as its reason for a refusal.
"""

import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import snakemake_executor_plugin_slurm as plugin  # type: ignore[import-untyped]

from makelm.errors import UserError
from makelm.launch.schedulers import slurm


def submit(executor: Any, job: Any) -> tuple[str, Path]:
    """Returns the job's id, and the file for what Slurm itself says of it."""
    folder = executor.slurm_logdir / f"rule_{job.name}" / plugin.get_job_wildcards(job)
    folder.mkdir(parents=True, exist_ok=True)
    # Through a shell, since `slurm_extra` is shell code.
    done = subprocess.run(
        f"{_command(executor, job, folder / '%j.log')} /dev/stdin", shell=True,
        input=f"#!/bin/sh\n{executor.format_job_exec(job)}\n", capture_output=True, text=True,
        errors="replace",
    )  # fmt: skip
    if done.returncode or "submission failed" in done.stderr:
        raise UserError(slurm.failure_message("sbatch", done))
    # A site's filter may print a banner before the id.
    ids = re.findall(r"^(\d+)(?:;\S+)?$", done.stdout, re.MULTILINE)
    job_id = ids[-1] if ids else plugin.validate_or_get_slurm_job_id("", done.stdout)
    for name in ("cluster", "clusters", "slurm_cluster"):
        if cluster := job.resources.get(name):
            executor._submitted_job_clusters.add(cluster)
    return job_id, folder / f"{job_id}.log"


def _command(executor: Any, job: Any, log: Path) -> str:
    plugin.validate_slurm_extra(job)
    parameters = {
        "run_uuid": executor.run_uuid,
        "slurm_logfile": log,
        "comment_str": f"rule_{job.name}_wildcards_{plugin.get_job_wildcards(job)}",
        # Without an account, Slurm's default is better than the plugin's guess.
        "account": next(executor.get_account_arg(job))
        if job.resources.get("slurm_account")
        else "",
        "partition": executor.get_partition_arg(job),
        "workdir": executor.workflow.workdir_init,
    }
    command = plugin.get_submit_command(
        job, parameters, executor.workflow.executor_settings, executor._failed_nodes
    )
    resources = dict(job.resources.items())
    if gres := resources.pop("gres", None):
        command += f" --gres={shlex.quote(gres)}"
    return f"{command}{plugin.set_gres_string(SimpleNamespace(resources=resources))}"
