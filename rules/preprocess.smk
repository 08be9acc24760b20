# From text to token shards, and from labelled files to examples. Job i of N tokenizes every Nth
# piece of a corpus, and one more job joins the pieces.

for rule_name, is_local in rules_of("preprocess").items():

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
