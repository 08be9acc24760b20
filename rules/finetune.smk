# Fine-tuning. A job holds several trials, each of which is stored on its own.


# Tunes on one task and scores on its dev set.
use rule run_job as finetune_glue with:
    output:
        launch.receipt("finetune_glue"),
    log:
        launch.log("finetune_glue"),


# Tunes on the training tasks of Super-NaturalInstructions.
use rule run_job as finetune_ni with:
    output:
        launch.receipt("finetune_ni"),
    log:
        launch.log("finetune_ni"),


# Tunes on your own prompts and answers.
use rule run_job as finetune_sft with:
    output:
        launch.receipt("finetune_sft"),
    log:
        launch.log("finetune_sft"),
