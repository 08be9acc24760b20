"""The stock way to pretrain a 2x128 BERT: `Trainer`, as in run_mlm.py. Prints held-out loss."""

import sys

import datasets
import transformers
from perf.peers.conditions import conditions

rows_folder, tokenizer_folder, output, steps, held_out_rows, manner = sys.argv[1:]
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
rows = datasets.load_from_disk(rows_folder).train_test_split(int(held_out_rows), shuffle=False)
config = transformers.BertConfig(
    num_hidden_layers=2, hidden_size=128, num_attention_heads=2, intermediate_size=512
)
with conditions(tuned=manner == "tuned"):
    settings = transformers.TrainingArguments(
        output, per_device_train_batch_size=32, max_steps=int(steps), learning_rate=1e-3,
        warmup_steps=0.06, weight_decay=0.01, save_strategy="no", report_to="none", use_cpu=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        transformers.BertForMaskedLM(config),
        settings,
        transformers.DataCollatorForLanguageModeling(tokenizer),
        rows["train"],
        rows["test"],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    print(trainer.evaluate()["eval_loss"])
