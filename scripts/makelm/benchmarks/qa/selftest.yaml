finetune:
  # The windows are short, so that each passage takes several.
  reader: {benchmark: qa, train: questions.jsonl, validation: questions.jsonl, models: bert, max_length: 32, dropout: 0}
evaluate:
  read: {benchmark: qa, validation: questions.jsonl, models: reader, max_length: 32}
