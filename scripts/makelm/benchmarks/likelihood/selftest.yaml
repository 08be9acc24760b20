evaluate:
  choices: &choices
    benchmark: likelihood
    models: gpt
    shots: 1
    custom_tasks:
      endings: {test: endings.jsonl, doc_to_text: start, doc_to_choice: endings, doc_to_target: label}
  masked_choices: {<<: *choices, models: bert}
  t5_choices: {<<: *choices, models: ./t5}
