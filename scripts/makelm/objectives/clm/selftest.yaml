pretrain:
  gpt: &gpt
    objective: clm
    corpus: text
    tokenizer: {train: bpe, vocab_size: 384}
    model: {layers: 2, hidden_size: 32, heads: 2, dropout: 0, init_std: 0.1, max_positions: 256}
    sequence_length: 64
  llama:
    <<: *gpt
    model: {type: llama, layers: 2, hidden_size: 32, heads: 4, kv_heads: 2, dropout: 0, init_std: 0.1, max_positions: 256}
    # Unlike Adam, plain SGD without clipping shows a gradient that is wrong by a factor.
    optimizer: sgd_momentum
    clip_grad_norm: 0
    learning_rate: 0.1
