# How much compute does Muon save over AdamW, and what would a larger run reach? Three sizes at
# three budgets, for one GPU. It has been planned, not run. Tune each arm's rate before you rely on it.
datasets:
  web: {hf: HuggingFaceFW/fineweb-edu, subset: sample-10BT, max_documents: 2000000}

pretrain:
  gpt:
    objective: clm
    preset: modern
    corpus: [web]
    tokenizer: {train: bpe, vocab_size: 16384}
    sequence_length: 1024
    batch_size: 128
    schedule: {warmup_steps: 100}
    seeds: [0, 1]
    matrix:
      model.layers: [4, 6, 8]
      tokens: [250M, 500M, 1B]
      optimizer:
        adamw: {optimizer: adamw, learning_rate: 2e-3}
        muon: {optimizer: muon}

report:
  baseline: {optimizer: adamw}
  scaling:
    entry: gpt
    predict: {parameters: 110M, tokens: 2.2B}
    flops: 1e18
