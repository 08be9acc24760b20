# Files, datasets, models and metrics, each at a checksum or a pinned revision. These are the only
# steps that use the network, so they stay on the login node.

for rule_name, is_local in rules_of("download").items():

    rule:
        name:
            rule_name
        input:
            launch.parents,
        output:
            launch.receipt(rule_name),
        log:
            launch.log(rule_name),
        localrule: is_local
        threads: launch.threads
        resources:
            **launch.resources,
        params:
            command=launch.command,
            steps=launch.steps,
        message:
            "{params.steps}"
        shell:
            RUN_JOB
