# The default study: a tiny BERT, pretrained on Python's documentation and tuned on sample tasks.
# It needs no network. For real data, start from recipes/laptop.yaml.
datasets:
  python: {builtin: python-docs, deduplicate: true}
  samples:
    path: samples/glue
    note: The samples are model-written and model-labelled; their scores compare with nothing published.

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
