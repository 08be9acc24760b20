# The default study: does Muon train a better GPT than AdamW? It is tiny and needs no network.
# For real data, start from recipes/laptop.yaml.
datasets:
  python: {builtin: python-docs, deduplicate: true}
  samples:
    path: samples/glue
    note: &made-up The samples are model-written and model-labelled; their scores compare with nothing published.
  tasks: {path: samples/ni, note: *made-up}

pretrain:
  gpt:
    objective: clm
    corpus: [python]
    tokenizer: {train: bpe, vocab_size: 1024}
    model: {type: llama, layers: 2, hidden_size: 64, heads: 2, dropout: 0}
    sequence_length: 128
    batch_size: 8
    steps: 150
    matrix:
      optimizer: # Each gets the best of its own rates.
        adamw: {optimizer: adamw, grid: {learning_rate: [1e-3, 3e-3]}}
        muon: {optimizer: muon, grid: {learning_rate: [1e-2, 3e-2]}}
    seeds: [0, 1, 2]

finetune:
  glue:
    benchmark: glue
    dataset: samples
    models: [gpt]
    tasks: [sst2]
    max_train_examples: 160
    batch_size: 16
    epochs: 3
    learning_rate: 1e-3
    seeds: [0, 1, 2]
  instruct:
    benchmark: ni
    dataset: tasks
    splits: samples/ni/splits/wide
    models: [gpt]
    max_source_length: 104
    max_target_length: 24
    max_eval_instances_per_task: 10
    batch_size: 16
    epochs: 5
    learning_rate: 3e-3

evaluate:
  perplexity: {benchmark: lm, dataset: python, holdout_fraction: 0.02, models: [gpt]}

report:
  title: Muon against AdamW
  baseline: {optimizer: adamw}
