# From text to token shards, and from labelled files to examples.


localrules:
    copy_tokenizer,
    prepare_task,


# A tokenizer learnt from the corpus.
use rule run_job as train_tokenizer with:
    output:
        launch.receipt("train_tokenizer"),
    log:
        launch.log("train_tokenizer"),


# Job i of N tokenizes every Nth piece of a corpus.
use rule run_job as tokenize_pieces with:
    output:
        launch.receipt("tokenize_pieces"),
    log:
        launch.log("tokenize_pieces"),


# Joins the pieces into training and held-out shards.
use rule run_job as merge_shards with:
    output:
        launch.receipt("merge_shards"),
    log:
        launch.log("merge_shards"),


# Reads and checks a task's files.
use rule run_job as prepare_task with:
    output:
        launch.receipt("prepare_task"),
    log:
        launch.log("prepare_task"),


# Makes a tokenizer's folder of GPT-2's two BPE files.
use rule run_job as copy_tokenizer with:
    output:
        launch.receipt("copy_tokenizer"),
    log:
        launch.log("copy_tokenizer"),


# Checks a Megatron pair against its tokenizer.
use rule run_job as check_megatron with:
    output:
        launch.receipt("check_megatron"),
    log:
        launch.log("check_megatron"),
