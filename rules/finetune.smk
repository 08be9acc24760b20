# Fine-tuning. A job holds several trials, each of which is stored on its own.


# Tunes on one task and scores on its dev set.
use rule run_job as finetune_glue with:
    output:
        launch.receipt("finetune_glue"),
    log:
        launch.log("finetune_glue"),
