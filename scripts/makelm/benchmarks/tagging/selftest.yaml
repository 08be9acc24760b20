finetune:
  # The windows are short, so that most sentences take several.
  tagger: {benchmark: tagging, train: tagged.conll, validation: tagged.conll, models: bert, max_length: 16, dropout: 0}
evaluate:
  tagged: {benchmark: tagging, validation: tagged.conll, models: tagger, max_length: 16}
