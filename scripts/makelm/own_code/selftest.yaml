pretrain:
  regularized:
    objective: samples/own-code/z_loss.py:ZLoss
    corpus: text
    tokenizer: {train: bpe, vocab_size: 384}
    model: {layers: 2, hidden_size: 32, heads: 2, dropout: 0, init_std: 0.1}
    sequence_length: 64
evaluate:
  pairs:
    benchmark: samples/own-code/pairs.py:MinimalPairs
    dataset: samples/own-code/pairs.csv
    models: gpt
    batch_size: 5
