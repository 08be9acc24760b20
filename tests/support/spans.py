"""Tiny tagging and question answering tasks, which a one-layer model learns in a second."""

import json
import random

_FILLERS = ["the", "a", "likes", "finds", "good", "dull", "road", "story"]
_ENTITIES = {"WHO": ["farmer", "teacher"], "WHAT": ["green apples", "terrible song"]}


def sentences(count, seed=0, length=8):
    """Pairs of words and tags."""
    draw, made = random.Random(seed), []
    for _ in range(count):
        tagged = []
        while len(tagged) < length:
            tagged += [(word, "O") for word in draw.choices(_FILLERS, k=draw.randint(1, 3))]
            kind = draw.choice(sorted(_ENTITIES))
            words = draw.choice(_ENTITIES[kind]).split()
            tagged += [(word, f"{'I' if at else 'B'}-{kind}") for at, word in enumerate(words)]
        made.append(tuple(map(list, zip(*tagged, strict=True))))
    return made


def write_conll(path, tagged):
    blocks = ("".join(f"{w}\t{t}\n" for w, t in zip(*one, strict=True)) for one in tagged)
    path.write_text("\n".join(blocks))


def questions(count, seed=0, length=8, unanswerable=0.0):
    """As the hub's rows. The answer is "green apples", wherever that stands."""
    draw, rows = random.Random(seed), []
    for index in range(count):
        words = draw.choices(_FILLERS, k=length)
        has_answer = draw.random() >= unanswerable
        words.insert(draw.randint(0, length), "green apples" if has_answer else "river")
        context = " ".join(words)
        answers = {"text": ["green apples"], "answer_start": [context.find("green")]}
        answers = {name: values * has_answer for name, values in answers.items()}
        rows.append({"id": f"q{index}", "question": "a", "context": context, "answers": answers})
    return rows


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_span_files(folder):
    """The test files are far longer than a window, and half of the second's have no answer."""
    write_conll(folder / "train.conll", sentences(64, length=20))
    write_conll(folder / "dev.conll", sentences(12, 1))
    write_conll(folder / "test.conll", sentences(6, 2, length=150))
    write_rows(folder / "train.jsonl", questions(64, length=30, unanswerable=0.2))
    write_rows(folder / "dev.jsonl", questions(12, 1))
    write_rows(folder / "test.jsonl", questions(12, 2, length=150, unanswerable=0.5))


_TINY = {"models": ["bert"], "max_length": 32, "batch_size": 8, "steps": 3}


def tiny_tagging(**changes):
    return (
        {"benchmark": "tagging", "train": "train.conll", "validation": "dev.conll"}
        | _TINY
        | changes
    )


def tiny_qa(**changes):
    return {"benchmark": "qa", "train": "train.jsonl", "validation": "dev.jsonl"} | _TINY | changes


def scored(entry, models, **changes):
    """The `evaluate` entry on the files of a `finetune` entry."""
    kept = entry.keys() & {"benchmark", "validation", "test", "max_length"}
    return {name: entry[name] for name in sorted(kept)} | {"models": models} | changes
