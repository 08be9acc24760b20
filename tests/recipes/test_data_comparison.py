"""The FineWeb-Edu recipe: its plan, and a small run against a stand-in for the hub."""

import os
import random
import re
import string
from collections import Counter

import pytest
import yaml
from support.hub_client import client_process
from support.hub_server import HubServer, parquet_bytes
from support.questions import hub_rows
from support.studies import ROOT, Project

from makelm import load_results
from makelm.planning.graph import build_graph
from makelm.report.corpora import cleaned_corpora

RECIPE = ROOT / "recipes/fineweb-edu.yaml"
TASKS = {
    "hellaswag": ("Rowan/hellaswag", "default"),
    "piqa": ("baber/piqa", "default"),
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy"),
}


def test_its_arms_share_one_download_and_one_tokenizer(tmp_path):
    steps = build_graph(RECIPE, tmp_path).steps.values()
    kinds = Counter(step.kind.name for step in steps)
    assert (kinds["hub_files"], kinds["filter"], kinds["minhash"]) == (2, 5, 2)
    runs = [step for step in steps if step.kind.name == "clm"]
    assert len(runs) == 12
    assert len({step.inputs["tokenizer"] for step in runs}) == 1


def pages(seed, count, lines=30):
    draw = random.Random(seed)
    words = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(99)]
    return [
        "\n".join(f"The {' '.join(draw.choices(words, k=6))} and the rest." for _ in range(lines))
        for _ in range(count)
    ]


def fill(hub):
    """The first two of FineWeb-Edu's four files have 30 good pages, and 10 with planted faults."""
    good, test = pages(0, 70), pages(1, 4)
    faulty = [*(f"{page} Again." for page in good[:5]), *pages(2, 4, lines=8), test[0]]
    texts = [*faulty, *good]
    hub.add_corpus("HuggingFaceFW/fineweb-edu", texts, subset="sample-10BT", num_shards=4)
    hub.add_corpus("wikimedia/wikipedia", pages(3, 20), subset="20231101.en")
    hub.add_dataset("allenai/c4", {"en": {"validation": [parquet_bytes({"text": test})]}})
    for task, (repo, subset) in TASKS.items():
        rows = {split: hub_rows(task, split) for split in ("validation", "test")}
        files = {
            split: [parquet_bytes({name: [row[name] for row in own] for name in own[0]})]
            for split, own in rows.items()
        }
        hub.add_dataset(repo, {subset: files})
    return len("".join(texts[:40]))


@pytest.mark.parametrize(
    "through_snakemake",
    [pytest.param(False, marks=pytest.mark.studies), pytest.param(True, marks=pytest.mark.slow)],
)
def test_it_runs_small_to_its_tables(tmp_path, through_snakemake):
    study = yaml.safe_load(RECIPE.read_text())
    gpt = study["pretrain"]["gpt"]
    gpt |= {"model": {"layers": 1, "hidden_size": 16, "heads": 2}, "seeds": [0], "tokens": 1024}
    gpt |= {"sequence_length": 128, "batch_size": 2, "schedule": {"warmup_steps": 1}}
    gpt["tokenizer"]["vocab_size"] = 300
    study["report"]["plots"] = False
    project = Project(tmp_path, **study)
    with HubServer() as hub:
        tokens = int(fill(hub) / 4.5)
        for dataset in study["datasets"].values():
            dataset.update({"max_tokens": tokens + 1} if "max_tokens" in dataset else {})
        environment = hub.environment(tmp_path / "hf")
        if through_snakemake:
            project.makelm("run", "--", "--cores", "1", env=os.environ | environment)
        else:
            plan = project.plan()
            with client_process(environment) as call:
                for step in (step for step in plan.todo.values() if step.kind.stage == "download"):
                    call("support.hub_client:execute", plan.store, step)
            project.run()
        assert not any(re.search("fineweb.*train-00003", path) for _, path, _ in hub.requests)

    tables = {one.table.title: one.table for one in cleaned_corpora(load_results(project.workdir))}
    left = {title: [int(line[1]) for line in table.lines[:-1]] for title, table in tables.items()}
    assert left == {
        "Cleaning edu": [40, 39],
        "Cleaning unique": [40, 39, 34],
        "Cleaning strict": [40, 36, 36, 35, 30],
        "Cleaning wiki": [20, 20],
    }
    assert {row["status"] for row in project.rows()} == {"ok"}
    for entry, metric in (("gpt", "loss"), ("perplexity", "perplexity")):
        assert len({row["value"] for row in project.rows(entry=entry, metric=metric)}) == 4
    assert len(project.rows(entry="zero_shot", metric="acc")) == 4 * len(TASKS)
