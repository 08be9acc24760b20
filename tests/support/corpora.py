"""Small corpora and tokenizers for the tests of preprocessing."""

import json
import random

from support.step_contexts import attempt_context

from makelm.data.corpus.reader import Corpus
from makelm.data.corpus.tokenizer_training import train_tokenizer

PROSE = (
    "The river rivers carried it's they'll Small boats, past quiet towns. (and) "
    "old mills; 1984 3.14 caf\u00e9 na\u00efve \u6f22\u5b57 while engineers measured every bridge!"
)
WORDS = PROSE.split()


def sample_texts(count, seed=0):
    draw = random.Random(seed)
    return [f"{' '.join(draw.choices(WORDS, k=draw.randint(3, 30)))} {n}" for n in range(count)]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def trained_tokenizer(folder, kind, texts=None, **settings):
    corpus = write_jsonl(folder / "corpus.jsonl", texts or sample_texts(200))
    tokenizer = {"train": kind, "vocab_size": 400, **settings}
    context = attempt_context(
        folder, {"tokenizer": tokenizer, "corpora": [{}]}, {"corpus.0": corpus}
    )
    train_tokenizer(context)
    return context.folder


def documents_of(*files, piece_bytes=None, dropped=None, **settings):
    return list(Corpus(files, settings, piece_bytes).documents(dropped))
