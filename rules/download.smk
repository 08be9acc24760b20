# The only steps that use the network. They stay on the login node.


localrules:
    download_url,
    download_dataset,
    download_model,
    download_metric,


# A file or archive, checked against its checksum.
use rule run_job as download_url with:
    output:
        launch.receipt("download_url"),
    log:
        launch.log("download_url"),


# A corpus or a labelled task, at a pinned revision.
use rule run_job as download_dataset with:
    output:
        launch.receipt("download_dataset"),
    log:
        launch.log("download_dataset"),


# A model or a tokenizer, at a pinned revision.
use rule run_job as download_model with:
    output:
        launch.receipt("download_model"),
    log:
        launch.log("download_model"),


# The code of a metric of the evaluate library, at a pinned revision.
use rule run_job as download_metric with:
    output:
        launch.receipt("download_metric"),
    log:
        launch.log("download_metric"),
