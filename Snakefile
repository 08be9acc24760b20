# Builds the study in config.yaml, or the one that --configfile names.

from makelm.launch.workflow import open_workflow

launch = open_workflow(workflow)


workdir: launch.workdir


wildcard_constraints:
    job=r"\d+",


rule all:
    input:
        launch.targets,
    localrule: True


# Every job runs its script, which starts the worker and then writes the receipt. A submitted job
# runs it directly. The stages' rules inherit from this one, each with its own receipt and log.
rule run_job:
    input:
        launch.parents,
    output:
        launch.receipt("run_job"),
    log:
        launch.log("run_job"),
    threads: launch.threads
    resources:
        **launch.resources,
    params:
        command=launch.command,
        steps=launch.steps,
    message:
        "{params.steps}"
    shell:
        "{params.command} 2>&1 | tee -i {log:q} >&2"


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
