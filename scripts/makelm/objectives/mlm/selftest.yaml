pretrain:
  bert:
    objective: mlm
    corpus: text
    tokenizer: {train: wordpiece, vocab_size: 256}
    model: {layers: 2, hidden_size: 32, heads: 2, dropout: 0, init_std: 0.1}
    sequence_length: 64
