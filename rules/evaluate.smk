# Scoring, and selection among a grid's cells.


localrules:
    select_best,
    write_submission,


# Scores a tuned model, or predicts a test set.
use rule run_job as evaluate_glue with:
    output:
        launch.receipt("evaluate_glue"),
    log:
        launch.log("evaluate_glue"),


# Picks the cell with the best mean over seeds.
use rule run_job as select_best with:
    output:
        launch.receipt("select_best"),
    log:
        launch.log("select_best"),


# The zip for the GLUE leaderboard.
use rule run_job as write_submission with:
    output:
        launch.receipt("write_submission"),
    log:
        launch.log("write_submission"),


# Job i of N answers its share of the prompts.
use rule run_job as generate_answers with:
    output:
        launch.receipt("generate_answers"),
    log:
        launch.log("generate_answers"),


# Scores a model or a baseline on Super-NaturalInstructions.
use rule run_job as evaluate_ni with:
    output:
        launch.receipt("evaluate_ni"),
    log:
        launch.log("evaluate_ni"),


# A model's loss on your own answers.
use rule run_job as evaluate_sft with:
    output:
        launch.receipt("evaluate_sft"),
    log:
        launch.log("evaluate_sft"),


# Compares a model's answers with your own.
use rule run_job as score_sft with:
    output:
        launch.receipt("score_sft"),
    log:
        launch.log("score_sft"),


# Perplexity and bits per byte.
use rule run_job as evaluate_lm with:
    output:
        launch.receipt("evaluate_lm"),
    log:
        launch.log("evaluate_lm"),


# Importance-weighted perplexity, and the use of the latent space.
use rule run_job as evaluate_vae with:
    output:
        launch.receipt("evaluate_vae"),
    log:
        launch.log("evaluate_vae"),


# Looks for a benchmark's examples in a corpus.
use rule run_job as find_contamination with:
    output:
        launch.receipt("find_contamination"),
    log:
        launch.log("find_contamination"),
