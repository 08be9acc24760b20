# Builds the study in config.yaml, or the one that --configfile names.

from makelm.launch.workflow import open_workflow

launch = open_workflow(workflow, config)


workdir: launch.workdir


wildcard_constraints:
    job=r"\d+",


rule all:
    input:
        launch.targets,
    localrule: True


# What every job does. The stages' rules inherit from it, each with its own receipt and log.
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
        """
        {params.command} --threads {threads} --memory-mb {resources.mem_mb} 2>&1 | tee {log:q} >&2
        touch {output:q}
        """


include: "rules/download.smk"
include: "rules/preprocess.smk"
include: "rules/pretrain.smk"
include: "rules/finetune.smk"
include: "rules/evaluate.smk"
include: "rules/report.smk"


onsuccess:
    launch.succeeded()


onerror:
    launch.failed()
