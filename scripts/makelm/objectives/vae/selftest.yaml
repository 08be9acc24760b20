pretrain:
  vae:
    objective: vae
    corpus: text
    tokenizer: {train: bpe, vocab_size: 384}
    model: {layers: 1, hidden_size: 32, heads: 2, latent_size: 4, dropout: 0, init_std: 0.1}
    kl: {cycles: 1}
evaluate:
  latent: {benchmark: vae, dataset: unseen, models: vae, importance_samples: 8}
