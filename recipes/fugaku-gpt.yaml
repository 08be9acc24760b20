# DeepSpeedFugaku's reference job: a GPT-2 of 124M parameters on CodeParrot, for 100 updates. It
# ends at 3% of a 3,200-update warmup, so it is a test of speed, and makelm warns of that. For a
# useful model, raise `steps` and `batch_size`. docs/gpt.md maps Megatron's flags to these settings.
# Run with makelm for three updates on other text, never on Fugaku. The job's processes go into the
# profile's makelm.yaml:
#   resources:
#     pretrain: {ranks_per_node: 4, threads: 4, micro_batch_size: 1, memory: 24GB, time: 2h,
#                activation_checkpointing: true}
datasets:
  # Tens of gigabytes. `max_documents` stops the download early, and data that Megatron has
  # tokenized is used in place: {megatron: /data/codeparrot/codeparrot_content_document}
  code: {hf: codeparrot/codeparrot-clean-train, text_column: content}

pretrain:
  gpt:
    objective: clm
    corpus: [code]
    split: [949, 50, 1]
    tokenizer: openai-community/gpt2
    model: {layers: 12, hidden_size: 768, heads: 12, max_positions: 1024}
    sequence_length: 1024
    batch_size: 4
    steps: 100
    learning_rate: 1.5e-4
    schedule: {kind: cosine, warmup_fraction: 0.01, decay_steps: 320000, min_learning_rate: 1e-5}
    weight_decay: 0.01
    clip_grad_norm: 1.0
    precision: fp32
    log_interval: 1
    checkpoint_interval: 10000
    eval_interval: 1000
    max_eval_examples: 40
    seeds: [1234]
