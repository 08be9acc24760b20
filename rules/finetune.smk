# Fine-tuning, one rule for each benchmark. A job holds several trials, each stored on its own.

for rule_name, is_local in rules_of("finetune").items():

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
