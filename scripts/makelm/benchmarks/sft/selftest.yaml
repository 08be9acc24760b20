datasets:
  answers: {path: samples/sft}
finetune:
  packed: &sft {benchmark: sft, dataset: answers, models: llama, pack_size: 192, max_length: 96, max_new_tokens: 10, max_eval_examples: 9, dropout: 0}
  adapted: {<<: *sft, models: gpt, pack_size: null, method: lora, lora: {rank: 4, dropout: 0}}
  prompted: {<<: *sft, pack_size: null, method: p_tuning}
evaluate:
  untuned: {benchmark: sft, dataset: answers, models: gpt, max_length: 96, max_new_tokens: 10, max_eval_examples: 9}
