"""Studies whose arms differ in their data."""

import random
import re
from collections import Counter
from importlib import metadata

import pytest
from support.corpora import write_jsonl
from support.gpt import tiny_gpt, tiny_lm
from support.studies import Project, tiny_bert, write_corpus

from makelm import load_results
from makelm.data.megatron import MegatronReader
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError
from makelm.launch.jobs import Capacity, make_jobs
from makelm.launch.profile import read_profile
from makelm.report.corpora import cleaned_corpora
from makelm.store.execute import Executor

OWN = "def no_cats(text):\n    return not text.startswith('the cat')\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    write_corpus(tmp_path / "other.txt", 40, seed=1)
    datasets = {
        "mine": {"path": "corpus.txt", "filters": "own.py:no_cats"},
        "unique": {"path": "corpus.txt", "filters": "own.py:no_cats", "deduplicate": "minhash"},
        "other": {"path": "other.txt"},
    }
    gpt = tiny_gpt(matrix={"corpus": ["text", "mine", "unique"]}, steps=2)
    gpt["tokenizer"] = {"train": "bpe", "vocab_size": 280, "corpus": "text"}
    return Project(tmp_path, datasets=datasets, pretrain={"gpt": gpt})


def steps_of(project, kind):
    return [step for step in project.plan().graph.steps.values() if step.kind.name == kind]


def test_arms_and_readers_share_the_cleaning_and_the_tokenizer(project):
    project.study["pretrain"]["bert"] = tiny_bert(corpus="mine")
    project.study["evaluate"] = {"lm": tiny_lm(dataset="mine", max_examples=5)}
    (cleaning,) = steps_of(project, "filter")
    assert len({step.inputs["tokenizer"] for step in steps_of(project, "clm")}) == 1
    readers = project.plan().graph.steps.values()
    kinds = sorted(step.kind.name for step in readers if cleaning.output() in step.parents)
    assert kinds == ["minhash", "minhash_signatures", "shards", "shards", "shards", "tokenizer"]


def test_each_filter_and_each_pass_of_minhash_is_shared_out_among_jobs(project):
    project.study["datasets"]["unique"]["filters"] = ["own.py:no_cats", "c4"]
    (project.folder / "makelm.yaml").write_text("resources: {preprocess: {jobs: 3}}")
    jobs = make_jobs(project.plan(), read_profile(project.folder), Capacity(cores=2))
    parts = Counter(job.rule for job in jobs if job.part and job.rule != "tokenize_pieces")
    assert parts == {
        "filter_pieces": 6,
        "sign_pieces": 3,
        "match_bands": 3,
        "deduplicate_pieces": 3,
    }


def test_arms_share_the_filters_that_they_start_with(project):
    lists = {"unique": ["gopher_quality", "c4", "own.py:no_cats"], "mine": ["gopher_quality", "c4"]}
    for name, filters in lists.items():
        project.study["datasets"][name]["filters"] = filters
    project.study["datasets"]["text"]["filters"] = ["gopher_quality", "fineweb"]
    before = {step.key: step.settings["filter"] for step in steps_of(project, "filter")}
    assert sorted(before.values()) == ["c4", "fineweb", "gopher_quality", "no_cats"]
    (project.folder / "own.py").write_text(OWN.replace("the cat", "a dog"))
    changed = before.keys() - {step.key for step in steps_of(project, "filter")}
    assert [before[key] for key in changed] == ["no_cats"]


@pytest.mark.parametrize("deduplicate", ["minhash", True])
def test_only_minhash_keeps_near_copies_from_both_sides_of_the_split(project, deduplicate):
    draw = random.Random(0)
    pages = [" ".join(draw.choices(["cat", "dog", "song", "road"], k=200)) for _ in range(20)]
    texts = [f"{page} {end}" for end in ("likes", "finds", "paints") for page in pages]
    path = write_jsonl(project.folder / "pages.jsonl", texts)
    project.study["datasets"]["pages"] = {"path": path.name, "deduplicate": deduplicate}
    project.study["pretrain"]["gpt"] = tiny_gpt(corpus="pages", holdout_fraction=0.4, split=None)
    plan = project.plan()
    for step in (step for step in plan.todo.values() if step.kind.stage == "preprocess"):
        Executor(plan.store).run(step)
    (shards,) = steps_of(project, "shards")
    tokenizer = load_tokenizer(plan.store.path(shards.inputs["tokenizer"])).backend

    def pages_in(split):
        tokens = MegatronReader(plan.store.path(shards.output()) / f"{split}-00000").tokens
        text = tokenizer.decode(tokens.tolist())
        return {page for page in pages if page in text}

    trained, held_out = pages_in("train"), pages_in("validation")
    assert trained and held_out and trained | held_out == set(pages)
    assert trained.isdisjoint(held_out) == (deduplicate == "minhash")


@pytest.mark.studies
def test_the_report_has_a_table_for_each_arm_with_all_its_filters(project):
    short = {"kind": "length", "options": {"max_characters": 130}}
    project.study["datasets"]["unique"]["filters"] = ["own.py:no_cats", short]
    project.study["pretrain"]["gpt"]["matrix"]["corpus"] = ["unique", "mine"]
    project.run()
    tables = [one.table for one in cleaned_corpora(load_results(project.workdir))]
    assert {table.title: [line[0] for line in table.lines] for table in tables} == {
        "Cleaning mine": ["read", "no_cats", "tokenizing"],
        "Cleaning unique": ["read", "no_cats", "length", "minhash", "tokenizing"],
    }


@pytest.mark.studies
def test_an_edit_of_a_filter_reruns_only_its_arms_and_the_report_shows_the_data(project):
    project.run()
    texts = project.corpus.read_text().strip().split("\n\n")
    cats = [text for text in texts if text.startswith("the cat")]
    page = (project.workdir / "results/report.html").read_text()
    data = " ".join(re.sub("<[^>]*>", " ", page[page.index('<section id="data">') :]).split())
    assert "Cleaning mine" in data
    assert re.search(rf"Cleaning unique .* no_cats {len(texts) - len(cats)} .* minhash \d", data)
    assert f"Dropped by no_cats: dropped {' '.join(cats[:3])}" in data
    (shards,) = (step for step in steps_of(project, "shards") if step.name == "mine")
    counts = project.manifests()[shards.key]["result"]
    assert f" {counts['train']['tokens'] + counts['validation']['tokens']:,} " in data
    (run,) = (m for m in project.manifests("pretrain").values() if "mine" in m["name"])
    assert f"mine {run['result']['blend'][0]['passes']:.3g}" in data
    (project.folder / "own.py").write_text(OWN.replace("the cat", "a dog"))
    todo = [step for step in project.plan().todo.values() if step.kind.name == "clm"]
    assert sorted(step.settings["corpus"] for step in todo) == [["mine"], ["unique"]]


def test_a_filter_that_may_move_documents_across_the_split_is_named(project):
    project.study["pretrain"]["gpt"]["holdout_fraction"] = 0.1
    project.study["evaluate"] = {"lm": tiny_lm(holdout_fraction=0.1, max_examples=None)}

    def is_named():
        return "under other filters" in " ".join(project.plan().graph.outline.tables[-1].notes)

    assert is_named()
    for name in ("mine", "unique"):
        project.study["datasets"][name]["filters"] = "gopher_quality"
    assert not is_named()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filters": ["gopher"]}, "'gopher' is no filter"),
        ({"filters": ["own.py:no_dogs"]}, r"mine\.filters.*doesn't define 'no_dogs'"),
        ({"filters": ["length"]}, "'length' needs 'options'"),
        ({"filters": [{"kind": "length", "options": {"min_word": 1}}]}, "mean 'min_words'"),
        ({"filters": [{"kind": "length", "options": {"min_words": "a"}}]}, "a whole number"),
        ({"deduplicate": "fuzzy"}, "true, false or minhash"),
    ],
)
def test_faulty_cleaning_is_refused_at_planning(project, change, message):
    project.study["datasets"]["mine"] |= change
    with pytest.raises(UserError, match=message):
        project.plan()


def test_only_published_filters_and_minhash_need_the_extra(project, monkeypatch):
    def version(name, installed=metadata.version):
        if name == "datatrove":
            raise metadata.PackageNotFoundError(name)
        return installed(name)

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(UserError, match=r"unique\.deduplicate: .*needs datatrove.*pip install"):
        project.plan()
    del project.study["datasets"]["unique"]["deduplicate"]
    assert len(steps_of(project, "filter")) == 1
