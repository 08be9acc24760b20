# Tk-Instruct's reference job: T5-XL (3B) tuned on Super-NaturalInstructions, beside the two copy
# baselines. Published ROUGE-L: 54.33, 14.20 and 28.54. makelm has planned this study, and never
# run it at this size. docs/switching.md maps Tk-Instruct's flags to these settings.
# The job's eight GPUs go into the profile's makelm.yaml:
#   resources:
#     finetune: {gpus: 8, engine: zero2, offload: true, micro_batch_size: 1, memory: 400GB,
#                time: 24h}
#     evaluate: {gpus: 1, memory: 64GB, time: 4h}

# With no `dataset`, the official tasks are downloaded at a pinned commit.
finetune:
  tk:
    benchmark: ni
    models: ["hf://google/t5-xl-lm-adapt"]
    encoding: {add_task_definition: true, num_pos_examples: 2}
    max_source_length: 1024
    max_target_length: 128
    max_new_tokens: 127  # Tk-Instruct's 128 counts the start token.
    max_instances_per_task: 100
    max_eval_instances_per_task: 100
    batch_size: 16
    epochs: 2
    learning_rate: 5e-5
    schedule: {kind: constant, warmup_steps: 0}
    weight_decay: 0
    precision: bf16
    log_interval: 500
    checkpoint_interval: 2500
    seeds: [42]

evaluate:
  baselines:
    benchmark: ni
    models: [copy_input, copy_demo]
