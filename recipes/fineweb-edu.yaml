# Does more cleaning improve FineWeb-Edu, or does a fifth of Wikipedia? Four arms of a small GPT
# share one tokenizer, one validation text and one budget, for one GPU. It needs the extra
# `cleaning`. It has been planned, and run only small, against a stand-in for the hub.
datasets:
  # Decontaminated alike, so that no arm wins by having seen the questions.
  edu: &edu
    hf: HuggingFaceFW/fineweb-edu
    subset: sample-10BT
    max_tokens: 2B
    filters: [decontaminate]
  # FineWeb removed near-copies only within each crawl.
  unique: {<<: *edu, deduplicate: minhash}
  strict:
    <<: *edu
    # FineWeb left out C4's rule that a line must end in punctuation.
    filters: [{kind: gopher_quality, options: {min_doc_words: 200}}, c4, decontaminate]
    deduplicate: minhash
  wiki: {hf: wikimedia/wikipedia, subset: 20231101.en, max_tokens: 500M, filters: [decontaminate]}
  web: {hf: allenai/c4, subset: en, split: validation, max_documents: 2000}

pretrain:
  gpt:
    objective: clm
    preset: modern
    tokenizer: {train: bpe, vocab_size: 16384, corpus: edu}
    validation_corpus: web
    model: {layers: 8}
    sequence_length: 1024
    batch_size: 128
    tokens: 1B
    schedule: {warmup_steps: 100}
    seeds: [0, 1, 2]
    matrix:
      data:
        edu: {corpus: [edu]}
        unique: {corpus: [unique]}
        strict: {corpus: [strict]}
        with_wiki: {corpus: [edu, wiki], corpus_weights: [4, 1]}

evaluate:
  perplexity: {benchmark: lm, dataset: web, models: gpt}
  zero_shot: {benchmark: likelihood, models: gpt, tasks: [hellaswag, piqa, arc_easy]}

report:
  baseline: {data: edu}
