# A first real study: pretrain a small BERT on part of Wikipedia, and compare it on GLUE with
# Google's model of the same size. It downloads from the Hugging Face hub.
datasets:
  wiki: {hf: wikimedia/wikipedia, subset: 20231101.en, max_documents: 4000}
  glue: {hf: nyu-mll/glue}

pretrain:
  bert:
    objective: mlm
    corpus: [wiki]
    tokenizer: google-bert/bert-base-uncased
    model: tiny
    sequence_length: 128
    batch_size: 32
    steps: 600
    learning_rate: 1e-3

finetune:
  glue:
    benchmark: glue
    dataset: glue
    models: [bert, "hf://google/bert_uncased_L-2_H-128_A-2"]
    tasks: [mrpc, stsb, rte]
    batch_size: 32
    epochs: 3
    grid: {learning_rate: [1e-4, 3e-4]}
    seeds: [0, 1]
