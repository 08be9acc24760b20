# Optimus: BERT and GPT-2 joined by a latent of 768, pretrained for one epoch on Wikipedia's
# sentences; then trained further and scored on SNLI's, and its encoder tuned on GLUE.
# Run with makelm for three updates of each VAE entry, on other text. The original used 8 GPUs:
# make all CONFIG=recipes/optimus.yaml PROFILE=gpu, with `micro_batch_size: 16` in the profile.
# docs/vae.md lists what differs from the original. Its published perplexities have a latent of 32.
datasets:
  wikipedia:
    hf: wikimedia/wikipedia
    subset: 20231101.en
    documents: sentences
    max_words: 63
    note: The original used an older Wikipedia, split into sentences by NLTK.
  snli_train: &snli
    hf: stanfordnlp/snli
    split: train
    text_column: hypothesis
    max_words: 100
    deduplicate: true
    note: SNLI's distinct hypotheses are not the sentences that Optimus published its scores on.
  snli_test: {<<: *snli, split: test}
  glue: {hf: nyu-mll/glue}

pretrain:
  optimus:
    objective: vae
    corpus: [wikipedia]
    holdout_fraction: 0.001
    model:
      encoder: hf://google-bert/bert-base-cased
      decoder: hf://openai-community/gpt2
      latent_size: 768
    sequence_length: 256
    batch_size: 128
    epochs: 1
    learning_rate: 5e-5
    schedule: {kind: linear, warmup_fraction: 0}
    weight_decay: 0
    kl: {beta: 1.0, cycles: 10, ratio_zero: 0.5, ratio_increase: 0.25, free_bits: 1.0}
    log_interval: 100
    checkpoint_interval: 20000
    seeds: [42]
  optimus_snli:
    objective: vae
    corpus: [snli_train]
    model: {checkpoint: optimus}
    sequence_length: 256
    batch_size: 5
    epochs: 1
    learning_rate: 5e-5
    schedule: {kind: linear, warmup_fraction: 0}
    weight_decay: 0
    kl: {beta: 1.0, cycles: 1, ratio_zero: 0.5, ratio_increase: 0.25, free_bits: 0.5}
    length_weighting: true
    seeds: [42]

finetune:
  glue:
    benchmark: glue
    dataset: glue
    models: [optimus]
    matrix:
      encoder:
        tuned: {learning_rate: 2e-5}
        frozen: {freeze_encoder: true, learning_rate: 1e-3}

evaluate:
  latent:
    benchmark: vae
    dataset: snli_test
    models: [optimus, optimus_snli]
    importance_samples: 100
