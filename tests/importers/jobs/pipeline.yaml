PRETRAIN:
  LEARNING_RATE: 5e-4
  NUM_STEPS: 900
  OPTIMIZER: sgd-momentum
SYSTEM:
  NUM_GPUS: 8
  MAX_MEMORY_IN_GB: 48
WANDB:
  API_KEY: s3cr3t-of-the-test
FINETUNE:
  MULTIPROCESS_GPU_LIST:
    - [0, 1, 2, 3]
    - [4, 5, 6, 7]
DATASET:
  HUGGINGFACE_DATASETS:
    - [wikipedia, 20220301.de]
    - [wikitext, wikitext-2-raw-v1]
  CUSTOMIZED_DATASETS:
    - /old-cluster/letters
TOKENIZER:
  NAME_OR_PATH: roberta-base
