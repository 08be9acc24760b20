# Scoring, and selecting a grid's best configuration by the mean over seeds.

for rule_name, is_local in rules_of("evaluate").items():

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
