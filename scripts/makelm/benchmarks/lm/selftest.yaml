evaluate:
  perplexity: {benchmark: lm, dataset: unseen, models: gpt, window: 16}
