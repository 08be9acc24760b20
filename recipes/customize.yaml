# A small chat model tuned on your own rows with NeMo Customizer's three methods, beside the model
# as it was released. The hyperparameters are those of Customizer's job form.
# docs/instruction-tuning.md describes the files, and docs/clusters.md the profile's catalogue:
#   catalogue:
#     hf://HuggingFaceTB/SmolLM2-135M-Instruct:
#       lora: {gpus: 1}
#       p_tuning: {gpus: 1}
#       all_weights: {gpus: 3, tensor_parallel_size: 3}
#       default: {gpus: 1}
datasets:
  # Point this at a folder with your train.jsonl and validation.jsonl, and remove the note.
  rows:
    path: ../samples/sft
    note: The samples are model-written and model-labelled; their scores compare with nothing published.

finetune:
  custom:
    benchmark: sft
    dataset: rows
    models: ["hf://HuggingFaceTB/SmolLM2-135M-Instruct"]
    matrix: {method: [lora, p_tuning, all_weights]}
    lora: {rank: 32, alpha: 32, dropout: 0.1}
    p_tuning: {virtual_tokens: 50}
    max_length: 2048
    max_new_tokens: 32
    batch_size: 8
    epochs: 1
    learning_rate: 1e-4
    weight_decay: 0.01
    optimizer: {betas: [0.9, 0.98]}
    schedule: cosine
    early_stopping: {patience: 10, min_delta: 0.001}

evaluate:
  released:
    benchmark: sft
    dataset: rows
    models: ["hf://HuggingFaceTB/SmolLM2-135M-Instruct"]
    max_length: 2048
    max_new_tokens: 32
