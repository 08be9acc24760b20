# How much compute does Muon save over AdamW? Three sizes at four budgets, for a laptop's CPU.
# Put your own idea in place of one arm, and tune each rate: an untuned baseline flatters the other.
# It downloads from the Hugging Face hub.
datasets:
  wiki: {hf: wikimedia/wikipedia, subset: 20231101.en, max_documents: 4000}

pretrain:
  gpt:
    objective: clm
    preset: modern
    corpus: [wiki]
    tokenizer: {train: bpe, vocab_size: 2048}
    sequence_length: 64
    batch_size: 16
    matrix:
      model.layers: [1, 2, 3]
      tokens: [60k, 125k, 250k, 500k]
      optimizer:
        adamw: {optimizer: adamw, learning_rate: 2e-3}
        muon: {optimizer: muon}

report:
  baseline: {optimizer: adamw}
  scaling: {entry: gpt, predict: {parameters: 4M, tokens: 1M}}
