# ExtremeBERT's recipe: BERT-large with pre-LN for 23,000 steps, then its 156 GLUE trials and the
# submission zip. Published: 81.1 on the GLUE test set after 1.3 days on 8 RTX 3090s.
# Not run with makelm. It needs GPUs: make all CONFIG=recipes/extremebert.yaml PROFILE=gpu, with
# `micro_batch_size` set in the profile. docs/pretraining.md lists what differs from the original.
datasets:
  wikipedia:
    hf: wikimedia/wikipedia
    subset: 20231101.en
    note: The original used the Wikipedia of March 2022, which the hub no longer serves.
  books:
    hf: lucadiliello/bookcorpusopen
    note: BookCorpusOpen is a third party's copy, so this is not the published protocol.
  glue: {hf: nyu-mll/glue}

pretrain:
  bert:
    objective: mlm
    corpus: [wikipedia, books]
    holdout_fraction: 0.1
    tokenizer: google-bert/bert-large-uncased
    model: {size: large, layer_norm: pre}
    sequence_length: 128
    max_predictions: 20
    batch_size: 4096
    steps: 23000
    optimizer: {kind: adamw, betas: [0.9, 0.98], eps: 1e-6}
    learning_rate: 1e-3
    schedule: {kind: elastic_step_decay, warmup_fraction: 0.06}
    weight_decay: 0.01
    clip_grad_norm: 0
    precision: fp16
    max_eval_examples: 4096
    seeds: [42]

finetune:
  glue:
    benchmark: glue
    dataset: glue
    models: [bert]
    tasks: [cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli]
    max_length: 128
    weight_decay: 0.1
    schedule: {kind: linear, warmup_fraction: 0.06}
    grid:
      epochs: [3, 5, 10]
      batch_size: [16, 32]
      learning_rate: [1e-5, 3e-5, 5e-5, 8e-5]
    per_task:
      mnli: &large
        batch_size: 32
        grid: {epochs: [3, 5], learning_rate: [5e-5, 8e-5]}
      qqp: *large
      qnli: *large
      rte: &from_mnli
        start_from: {task: mnli, epochs: 3, learning_rate: 5e-5}
      mrpc: *from_mnli
      stsb: *from_mnli
    seeds: [42]
