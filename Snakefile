# Builds the study in config.yaml, or the one that --configfile names.

from makelm.cli.live import live_progress
from makelm.launch.snakemake.workflow import open_workflow
from makelm.planning.step_types import rules_of
from makelm.workdir.forecast import make_forecast

launch = open_workflow(workflow, make_forecast, live_progress)


workdir: launch.workdir


wildcard_constraints:
    job=r"\d+",


rule all:
    input:
        launch.targets,
    localrule: True


# It has no jobs, and stays for the commands and profiles that name it.
rule run_job:
    localrule: True


# Every job runs its script, which starts the worker and then writes the receipt. A submitted job
# runs it directly. The shell and tee outlive SIGTERM, so that the worker can save and say so, and
# the log goes on if nothing reads stderr any more.
RUN_JOB = "trap : TERM; {params.command} 2>&1 | (trap '' TERM PIPE; tee -i {log:q}) >&2"


# Each stage makes its rules from the step types that the benchmarks and objectives declare.
include: "rules/download.smk"
include: "rules/preprocess.smk"
include: "rules/pretrain.smk"
include: "rules/finetune.smk"
include: "rules/evaluate.smk"
include: "rules/report.smk"


onstart:
    launch.started(workflow)


onsuccess:
    launch.succeeded()


onerror:
    launch.failed()
