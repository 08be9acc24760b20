"""The stock way to run one MRPC trial: `Trainer`, as in run_glue.py. Prints accuracy and F1."""

import json
import sys

import datasets
import transformers
from perf.peers.conditions import conditions
from sklearn.metrics import accuracy_score, f1_score

data, model_folder, output, learning_rate, seed, manner = sys.argv[1:]
grouped = manner == "tuned"
transformers.set_seed(int(seed))
tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)


def encode(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    padded = False if grouped else "max_length"
    return tokenizer(
        batch["first"], batch["second"], padding=padded, max_length=128, truncation=True
    )


def measure(outputs: transformers.EvalPrediction) -> dict[str, float]:
    pair = outputs.label_ids, outputs.predictions.argmax(-1)
    return {"accuracy": 100 * accuracy_score(*pair), "f1": 100 * f1_score(*pair)}


files = {split: f"{data}/{split}.jsonl" for split in ("train", "validation")}
# The cache is shared, so only a sweep's first trials tokenize.
splits = datasets.load_dataset("json", data_files=files, cache_dir=f"{output}/../cache")
splits = splits.map(encode, batched=True)
with conditions(tuned=grouped):
    settings = transformers.TrainingArguments(
        output, per_device_train_batch_size=32, num_train_epochs=1, seed=int(seed), use_cpu=True,
        learning_rate=float(learning_rate), warmup_steps=0.06, weight_decay=0.1, report_to="none",
        train_sampling_strategy="group_by_length" if grouped else "random", save_strategy="no",
    )  # fmt: skip
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=2),
        settings,
        None if grouped else transformers.default_data_collator,
        splits["train"],
        splits["validation"],
        processing_class=tokenizer,
        compute_metrics=measure,
    )
    trainer.train()
    trainer.save_model()
    scores = trainer.evaluate()
    print(json.dumps({name: scores[f"eval_{name}"] for name in ("accuracy", "f1")}))
