# Pretraining, one job for each model.


# Continues from its newest checkpoint, if it has one.
use rule run_job as pretrain_model with:
    output:
        launch.receipt("pretrain_model"),
    log:
        launch.log("pretrain_model"),
