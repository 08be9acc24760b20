"""Greedy answers of flan-t5-small to NI prompts, against `generate` as Tk-Instruct calls it."""

import time
from functools import partial
from pathlib import Path

from makelm.benchmarks.ni.instances import items_of, read_tasks
from makelm.benchmarks.ni.prompts import make_prompt
from makelm.benchmarks.ni.settings import Encoding
from makelm.benchmarks.ni.tasks import read_task_list, task_files
from makelm.data.download.hub_model import locate_model
from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.environment import keep_freed_memory
from perf.bench import Bench
from perf.compare import Outcome, as_peer, compare, note, require_same
from perf.peers.conditions import TUNED

MODEL = "hf://google/flan-t5-small"
SOURCE_LENGTH, NEW_TOKENS = 1024, 128
TASKS, INSTANCES = 6, 6
PEER_BATCH_SIZE, SORTED_BATCH_SIZE = 2, 8


def run(bench: Bench) -> None:
    folder = locate_model(MODEL)
    prompts = _prompts(bench.need("natural-instructions"), folder)
    peer = partial(_time_generate, folder, prompts)
    peers = {
        "generate, batch 2 in file order": as_peer(peer),
        f"generate, batch 8 by length, {TUNED}": as_peer(partial(peer, by_length=True), tuned=True),
    }
    ours = partial(_time_makelm, folder, prompts)
    require_same(compare("NI generation", "prompts/s", ours, peers, bench.rounds), "texts")


def _prompts(root: Path, model: Path) -> list[str]:
    """The first instances of tasks spread evenly over the test list."""
    names = read_task_list(root / "splits" / "default" / "test_tasks.txt")
    paths = task_files(root / "tasks", names[:: max(1, len(names) // TASKS)][:TASKS])
    tokenizer, encoding = load_hf_tokenizer(model), Encoding(num_pos_examples=2)
    prompts = [
        make_prompt(task, instance["input"], encoding, tokenizer, SOURCE_LENGTH).text
        for task, instance in items_of(read_tasks(paths, first=INSTANCES))
    ]
    tokens = sum(len(tokenizer.encode(prompt)) for prompt in prompts)
    note(f"{len(prompts)} prompts of {len(paths)} tasks, {tokens / len(prompts):.0f} tokens each")
    return prompts


def _time_makelm(folder: Path, prompts: list[str]) -> Outcome:
    from makelm.models.generation import generate_answers
    from makelm.models.text_models import load_text_model

    keep_freed_memory()  # As makelm's worker does.
    text_model = load_text_model(folder)
    codec, started = text_model.codec, time.process_time()
    ids = [
        codec.keep_start(codec.prompt_ids(prompt), SOURCE_LENGTH, with_end=True)
        for prompt in prompts
    ]
    answers = [answer.strip() for answer in generate_answers(text_model, ids, NEW_TOKENS)]
    return Outcome(len(prompts) / (time.process_time() - started), answers)


def _time_generate(folder: Path, prompts: list[str], *, by_length: bool = False) -> Outcome:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, started = AutoModelForSeq2SeqLM.from_pretrained(folder), time.process_time()
    order, answers = list(range(len(prompts))), [""] * len(prompts)
    if by_length:
        order.sort(key=lambda place: len(tokenizer.encode(prompts[place])))
    size = SORTED_BATCH_SIZE if by_length else PEER_BATCH_SIZE
    for places in (order[start : start + size] for start in range(0, len(order), size)):
        batch = tokenizer(
            [prompts[place] for place in places], max_length=SOURCE_LENGTH, padding=True,
            truncation=True, return_tensors="pt",
        )  # fmt: skip
        outputs = model.generate(**batch, max_new_tokens=NEW_TOKENS)
        for place, output in zip(places, outputs, strict=True):
            answers[place] = tokenizer.decode(output, skip_special_tokens=True).strip()
    return Outcome(len(prompts) / (time.process_time() - started), answers)
