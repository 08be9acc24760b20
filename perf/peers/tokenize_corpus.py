"""The stock way to full rows of tokens: `datasets.map` twice, as in run_mlm.py."""

import sys
from itertools import chain

import datasets
import transformers

corpus, tokenizer_folder, output, processes = sys.argv[1:]
LENGTH = 128
tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)


def encode(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    return tokenizer(batch["text"], return_special_tokens_mask=True)


def regroup(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    joined = {name: list(chain.from_iterable(rows)) for name, rows in batch.items()}
    starts = range(0, len(joined["input_ids"]) - LENGTH + 1, LENGTH)
    return {name: [ids[at : at + LENGTH] for at in starts] for name, ids in joined.items()}


text = datasets.Dataset.from_parquet(corpus, cache_dir=f"{output}.cache")
rows = text.map(encode, batched=True, num_proc=int(processes), remove_columns=["text"])
rows.map(regroup, batched=True, num_proc=int(processes)).save_to_disk(output)
