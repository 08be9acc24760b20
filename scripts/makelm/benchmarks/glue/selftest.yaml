datasets:
  glue: {path: glue}
finetune:
  # Only an entry with all nine tasks predicts test sets.
  glue: {benchmark: glue, dataset: glue, models: bert, max_length: 48, dropout: 0}
  similarity: {benchmark: glue, dataset: glue, models: bert, tasks: stsb, max_length: 48, dropout: 0, method: lora, lora: {rank: 4, dropout: 0}}
evaluate:
  rescored: {benchmark: glue, dataset: glue, models: similarity, tasks: stsb, max_length: 48}
