# Tiny models of each objective (BERT, GPT and the VAE), with snapshots, a fine-tuning grid and
# baselines. It needs no network, and shows the settings: its scores mean little.
datasets:
  python: {builtin: python-docs, deduplicate: true}
  samples:
    path: ../samples/glue
    note: &made-up The samples are model-written and model-labelled; their scores compare with nothing published.
  tasks: {path: ../samples/ni, note: *made-up}
  scenes: {path: ../samples/sentences/scenes.txt, documents: lines, note: *made-up}

pretrain:
  bert:
    objective: mlm
    corpus: [python]
    tokenizer: {train: wordpiece, vocab_size: 4096}
    model: {layers: 2, hidden_size: 128, heads: 2}
    sequence_length: 64
    batch_size: 32
    steps: 200
    learning_rate: 1e-3
  gpt:
    objective: clm
    corpus: [python]
    tokenizer: {train: bpe, vocab_size: 2048}
    model: {layers: 2, hidden_size: 128, heads: 2, dropout: 0}
    sequence_length: 128
    batch_size: 8
    steps: 120
    learning_rate: 2e-3
    max_eval_examples: 32
    snapshots: [30, 60]
  vae:
    objective: vae
    corpus: [scenes]
    holdout_fraction: 0.05
    tokenizer: {train: bpe, vocab_size: 448}
    model: {layers: 1, hidden_size: 64, heads: 2, latent_size: 16, init_std: 0.1, dropout: 0}
    steps: 400
    learning_rate: 3e-3
    kl: {cycles: 1, free_bits: 1.0}

finetune:
  glue:
    benchmark: glue
    dataset: samples
    models: [bert]
    tasks: [sst2, mrpc, stsb]
    batch_size: 16
    epochs: 4
    grid: {learning_rate: [3e-4, 1e-3]}
    seeds: [0, 1]
  instruct:
    benchmark: ni
    dataset: tasks
    models: [gpt]
    max_source_length: 96
    max_target_length: 24
    batch_size: 16
    epochs: 8
    learning_rate: 2e-3

evaluate:
  perplexity: {benchmark: lm, dataset: python, holdout_fraction: 0.02, models: [gpt/snapshots]}
  latent: {benchmark: vae, dataset: scenes, holdout_fraction: 0.05, models: [vae]}
  copying: {benchmark: ni, dataset: tasks, models: [copy_input, copy_demo]}
