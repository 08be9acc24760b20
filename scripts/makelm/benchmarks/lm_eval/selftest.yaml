requires: [lm_eval, datasets]
evaluate:
  harness: {benchmark: lm_eval, models: gpt, tasks: own_endings, include_path: harness}
