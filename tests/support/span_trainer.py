"""Tagging and question answering with transformers' `Trainer`, as its examples do them."""

import json
import re

import numpy as np
import transformers
from seqeval.metrics import f1_score

from makelm.benchmarks.qa.scores import answer_scores


def _trainer(model, rows, collator, folder, **settings):
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=32, per_device_eval_batch_size=32, warmup_steps=0.06,
        weight_decay=0.1, save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True,
        logging_strategy="no", **settings,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, collator, rows)
    trainer.train()
    return trainer


def _sentences(path):
    blocks = re.split(r"\n\s*\n", path.read_text().strip())
    return [list(zip(*(line.split("\t") for line in b.split("\n")), strict=True)) for b in blocks]


def tagging_f1(model, train, validation, folder, *, seed, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    train, validation = _sentences(train), _sentences(validation)
    names = sorted({tag for _, tags in train + validation for tag in tags})

    def encode(words, tags):
        row = tokenizer(list(words), is_split_into_words=True)
        owners = row.word_ids()
        pairs = zip(owners, [None, *owners], strict=False)
        labels = [-100 if w in (None, before) else names.index(tags[w]) for w, before in pairs]
        return {**row, "labels": labels}

    transformers.set_seed(seed)
    tagger = transformers.AutoModelForTokenClassification.from_pretrained(
        model, num_labels=len(names)
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    rows = [encode(*one) for one in train]
    trainer = _trainer(tagger, rows, collator, folder, seed=seed, **settings)
    logits, labels, _ = trainer.predict([encode(*one) for one in validation])
    gold, predicted = (
        [[names[tag] for tag in row[own != -100]] for row, own in zip(tags, labels, strict=True)]
        for tags in (labels, logits.argmax(-1))
    )
    return 100 * f1_score(gold, predicted)


def _windows(path, tokenizer):
    """Each with its question, and its passage's offsets by their places."""
    articles = json.loads(path.read_text())["data"]
    for paragraph in (one for article in articles for one in article["paragraphs"]):
        for asked in paragraph["qas"]:
            found = tokenizer(
                asked["question"].strip(), paragraph["context"], truncation="only_second",
                max_length=384, stride=128, return_overflowing_tokens=True,
            )  # fmt: skip
            for window in found.encodings:
                texts = enumerate(window.sequence_ids)
                offsets = {at: window.offsets[at] for at, text in texts if text == 1}
                row = {"input_ids": window.ids, "token_type_ids": window.type_ids}
                yield row, asked | {"context": paragraph["context"]}, offsets


def qa_f1(model, train, validation, folder, *, seed, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = []
    for row, asked, offsets in _windows(train, tokenizer):
        start = asked["answers"][0]["answer_start"]
        end = start + len(asked["answers"][0]["text"])
        first = [at for at, (begin, _) in offsets.items() if begin <= start]
        last = [at for at, (_, stop) in offsets.items() if stop >= end]
        span = (first[-1], last[0]) if first and last else (0, 0)
        rows.append(row | {"start_positions": span[0], "end_positions": span[1]})
    transformers.set_seed(seed)
    reader = transformers.AutoModelForQuestionAnswering.from_pretrained(model)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = _trainer(reader, rows, collator, folder, seed=seed, **settings)
    windows, best = list(_windows(validation, tokenizer)), {}
    logits = trainer.predict([row for row, _, _ in windows]).predictions
    for (_, asked, offsets), starts, ends in zip(windows, *logits, strict=True):
        spans = [(i, j) for i in offsets for j in range(i, i + 30) if j in offsets]
        score, i, j = max((starts[i] + ends[j], i, j) for i, j in spans)
        text = asked["context"][offsets[i][0] : offsets[j][1]]
        f1 = answer_scores(text, [one["text"] for one in asked["answers"]], is_v2=False)[1]
        best[asked["id"]] = max(best.get(asked["id"], (-np.inf, 0)), (score, f1))
    return float(np.mean([f1 for _, f1 in best.values()]))
