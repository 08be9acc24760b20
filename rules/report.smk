# From stored results to the results folder.


localrules:
    write_report,


# Tables, and links to the models by name.
use rule run_job as write_report with:
    output:
        launch.receipt("write_report"),
    log:
        launch.log("write_report"),
