"""The README's first real study, against a hub on loopback that serves real data."""

import csv
import json
import math
import os
import random
from itertools import cycle, islice
from pathlib import Path

import pyarrow.parquet
import pytest
import yaml
from huggingface_hub import snapshot_download
from support.hub_server import HubServer, parquet_bytes
from support.studies import ROOT, Project

pytestmark = pytest.mark.slow

TOKENIZER, RELEASED = "google-bert/bert-base-uncased", "google/bert_uncased_L-2_H-128_A-2"
VALIDATION_ROWS = {"mrpc": 408, "stsb": 1500, "rte": 277}
# For each task: its folder, the columns of its texts and label in the TSV files, and the label.
TSV = {
    "mrpc": ("MRPC", (3, 4, 0), int),
    "stsb": ("STS-B", (7, 8, 9), float),
    "rte": ("RTE", (1, 2, 3), ["entailment", "not_entailment"].index),
}


def wikipedia_articles(shared):
    """Reshuffled and repeated to 150,000 rows, about as many as a shard on the hub has."""
    paths = sorted((shared / "data/corpora/wikipedia").glob("*.jsonl"))
    articles = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    random.Random(0).shuffle(articles)
    return list(islice(cycle(articles), 150_000))


def glue_splits(shared, task):
    folder, (first, second, label), parse = TSV[task]
    splits = {}
    for split, name in (("train", "train"), ("validation", "dev")):
        path = shared / "data/glue" / folder / f"{name}.tsv"
        with path.open(encoding="utf-8-sig", newline="") as file:
            _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        splits[split] = [(row[first], row[second], parse(row[label])) for row in rows]
    return splits | {"test": [(*texts, -1) for *texts, _ in splits["validation"]]}


def real_files(repo, *patterns):
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.txt", *patterns]))


def test_the_laptop_recipe_runs_to_its_tables_in_one_go(shared, tmp_path):
    articles = wikipedia_articles(shared)
    columns = {name: [row[name] for row in articles] for name in ("id", "url", "title", "text")}
    shard = parquet_bytes(columns, row_group_size=1000)
    assert len(shard) >= 150e6
    project = Project(tmp_path)
    project.study = yaml.safe_load((ROOT / "recipes/laptop.yaml").read_text())
    project.study["pretrain"]["bert"]["steps"] = 30
    del project.study["finetune"]["glue"]["epochs"]
    project.study["finetune"]["glue"]["steps"] = 10

    with HubServer() as hub:
        hub.add_dataset("wikimedia/wikipedia", {"20231101.en": {"train": [shard, shard]}})
        hub.add_glue("nyu-mll/glue", {task: glue_splits(shared, task) for task in TSV})
        hub.add_model(TOKENIZER, real_files(TOKENIZER))
        hub.add_model(RELEASED, real_files(RELEASED, "model.safetensors"))
        env = os.environ | hub.environment(tmp_path / "hf")
        done = project.makelm("run", "--", "--cores", "1", env=env)
    print(done.stdout, done.stderr)

    assert sum(size for path, size in hub.served.items() if "wikipedia" in path) < len(shard) / 10
    (part,) = project.workdir.glob("store/download/*/**/part-*.parquet")
    assert pyarrow.parquet.read_table(part)["text"].to_pylist() == columns["text"][:4000]
    assert {row["status"] for row in project.rows()} == {"ok"}
    (loss,) = project.rows(entry="bert", metric="loss")
    assert float(loss["value"]) < math.log(30522) - 1
    for task, examples in VALIDATION_ROWS.items():
        rows = project.rows(entry="glue", task=task)
        assert {row["examples"] for row in rows} == {str(examples)}
        assert len({row["key"] for row in rows}) == 2 * 2 * 2  # Models, learning rates and seeds.
    assert all(name in done.stdout for name in ("MRPC", "STS-B", "RTE", RELEASED))
    assert "STS-B" in (project.workdir / "results/report.html").read_text()
