"""Why Tk-Instruct's other flags are not carried. Keys are flags and globs, separated by spaces."""

from makelm.importers.conversion import STORE

NEUTRAL = {
    "num_beams": "1",
    "generation_num_beams": "1",
    "label_smoothing_factor": "0",
    "ignore_pad_token_for_loss": "true",
    "group_by_length": "false",
    "load_best_model_at_end": "false",
    "adafactor": "false",
}
"""Flags that change results at any other value than this."""

HARMLESS = {
    "--output_dir --overwrite_* --cache_dir --logging_dir --save_total_limit --save_strategy "
    "--resume_from_checkpoint": STORE,
    "--predict_with_generate": "makelm always scores generated answers.",
    "--do_eval --evaluation_strategy --eval_strategy --denser_evaluation --eval_accumulation_steps "
    "--metric_for_best_model --greater_is_better": (
        "makelm scores the loss of validation tasks, if there are any, and answers the test tasks."
    ),
    "--logging_* --log_* --disable_tqdm --report_to --run_name": (
        "makelm logs to the workdir, and to what the study's `tracking` names."
    ),
    "--local_rank --ddp_* --dataloader_num_workers --dataloader_pin_memory --sharded_ddp "
    "--preprocessing_num_workers --pad_to_max_length --use_fast_tokenizer --tf32 --*_full_eval "
    "--remove_unused_columns": "It changes only speed and rounding.",
    "--adam_*": "It belongs to an optimizer that is not in use.",
    "--use_auth_token --hub_token --token": "A secret. For a private model, set HF_TOKEN.",
    "--push_to_hub* --hub_*": "makelm uploads nothing. Tuned models are in results/models.",
    "--do_demo": "`makelm generate` answers prompts.",
}

CHANGING = {
    "--num_beams --generation_num_beams": "makelm decodes greedily.",
    "--label_smoothing_factor --ignore_pad_token_for_loss": (
        "The loss is plain cross-entropy over the answer's tokens."
    ),
    "--max_train_samples --max_eval_samples --max_predict_samples": (
        "makelm caps instances for each task, not in total."
    ),
    "--tokenizer_name --config_name --model_revision --lang --forced_bos_token --source_prefix": (
        "The model brings its own tokenizer and config, and prompts get no prefix."
    ),
    "--group_by_length --sortish_sampler --dataloader_drop_last --data_seed": (
        "makelm draws its batches at random, by the entry's seed."
    ),
    "--load_best_model_at_end": "The last weights are kept. See `early_stopping`.",
    "--optim": "makelm has no such optimizer, and uses AdamW.",
}
