"""Small corpora and tokenizers for the tests of preprocessing."""

import json
import random
from collections import Counter

from support.step_contexts import attempt_context

from makelm.data.corpus.documents import Reading, keep_usable
from makelm.data.corpus.pieces import plan_pieces
from makelm.data.corpus.train_tokenizer import train_tokenizer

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
    reading = Reading(**settings)
    pieces = plan_pieces(files, reading, piece_bytes)
    texts = (text for piece in pieces for text in piece.documents(reading))
    return list(keep_usable(texts, reading, Counter() if dropped is None else dropped))
