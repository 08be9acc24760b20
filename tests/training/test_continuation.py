"""A run that starts from a trained model doesn't draw that model's batches again."""

import random
import shutil
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gpt import tiny_gpt
from support.instructions import DATASETS, tiny_model, tiny_ni, tiny_sft
from support.interruptions import run_with_a_break, weight_files
from support.older_release import corrected
from support.studies import Project, tiny_bert, tiny_glue, write_corpus
from support.vaes import tiny_vae, vae_project

from makelm.training.loop import Loop
from makelm.training.sampling import Leg, Order, shuffled

ENTRIES = {"clm": tiny_gpt, "mlm": tiny_bert, "vae": tiny_vae}


def continuing(entry, start, **changes):
    tokenizers = {name: None for name in entry if name.endswith("tokenizer")}
    return entry | tokenizers | {"model": {"checkpoint": start}, **changes}


def project_of(folder, **sections):
    """Its sentences all differ, so that a row is known by its tokens."""
    project, draw = vae_project(folder, **sections), random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=3)) for _ in range(40)]
    lines = (" ".join(draw.choices(words, k=6)).capitalize() + "." for _ in range(1000))
    project.corpus.write_text("\n\n".join(lines))
    return project


def rows_trained_on(project):
    """Run the study. For each entry, the rows of its batches in order, with any mask taken off."""
    seen, update = defaultdict(list), Loop._update

    def recording(loop):
        batch = loop.feed.collate(loop.feed.samples(loop.state.step)).tensors
        rows = next(batch[n] for n in ("source", "input_ids", "decoder_ids") if n in batch).clone()
        if "positions" in batch:
            slots, width = batch["slots"], batch["positions"].shape[1]
            rows[slots // width, batch["positions"].flatten()[slots]] = batch["labels"]
        if "lengths" in batch:
            rows = [row[:length] for row, length in zip(rows, batch["lengths"], strict=True)]
        seen[loop.context.name.split()[0].rstrip(":")] += [tuple(row.tolist()) for row in rows]
        return update(loop)

    with mock.patch.object(Loop, "_update", recording):
        project.run()
    return seen


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(0, 2), st.integers(1, 60)), max_size=5))
def test_a_chain_of_runs_has_every_item_once_in_each_pass(size, runs):
    legs = [Leg(*run) for run in runs]
    items = [
        item
        for index, leg in enumerate(legs)
        for item in Order(size, leg.seed, legs[:index]).items(np.arange(leg.draws)).tolist()
    ]
    passes = [items[start : start + size] for start in range(0, len(items), size)]
    assert all(len(set(one)) == len(one) and set(one) <= set(range(size)) for one in passes)
    if legs:
        first = shuffled(np.arange(legs[0].draws), size, legs[0].seed).tolist()
        assert items[: legs[0].draws] == first


@pytest.mark.parametrize("objective", ENTRIES)
def test_a_chain_of_continuations_never_sees_a_row_twice(tmp_path, objective):
    entry = ENTRIES[objective](steps=10, max_eval_examples=2)
    chain = {
        "first": entry,
        "second": continuing(entry, "first", batch_size=6, seeds=[1]),
        "third": continuing(entry, "second"),
    }
    project = project_of(tmp_path, pretrain=chain)
    seen = rows_trained_on(project)
    rows = [row for name in chain for row in seen[name]]
    assert len(set(rows)) == len(rows) == 220
    # The second has a seed of its own, so an earlier release replayed nothing for it.
    assert corrected(project) == {("third", objective)}


def test_through_a_snapshot_a_grid_and_another_corpus(tmp_path):
    write_corpus(tmp_path / "other.txt")
    entry = tiny_gpt(steps=10, max_eval_examples=2)
    chain = {
        "first": entry | {"snapshots": [4], "grid": {"learning_rate": [1e-3, 1e-2]}},
        "branch": continuing(entry, "first/snapshots"),
        "away": continuing(entry, "first", corpus="other"),
        "back": continuing(entry, "away", corpus=["other", "text"], corpus_weights=[1, 99]),
    }
    project = project_of(tmp_path, pretrain=chain, datasets={"other": {"path": "other.txt"}})
    seen = rows_trained_on(project)
    first, from_snapshot, from_end = seen["first"][:80], seen["branch"][:80], seen["branch"][80:]
    assert not set(first[:32]) & set(from_snapshot)
    assert not set(first) & {*from_end, *seen["back"]}
    assert corrected(project) == {("branch", "clm"), ("back", "clm")}


@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_a_folder_from_another_study_is_not_replayed(tmp_path, objective):
    entry = ENTRIES[objective](steps=5, max_eval_examples=2)
    first = project_of(tmp_path / "a", pretrain={"run": entry})
    before = rows_trained_on(first)["run"]
    shutil.copytree(first.model("run"), tmp_path / "copy")
    runs = {"copy": continuing(entry, "../copy")}
    assert (
        len(set(before) & set(rows_trained_on(project_of(tmp_path / "b", pretrain=runs))["copy"]))
        < 12
    )
    linked = project_of(
        tmp_path / "c", pretrain={"run": continuing(entry, str(first.model("run")))}
    )
    linked.run()
    assert corrected(linked) == {("run", objective)}


def test_a_resumed_continuation_equals_an_unbroken_one(tmp_path):
    chain = {"first": tiny_gpt(), "more": continuing(tiny_gpt(checkpoint_interval=2), "first")}
    whole, broken = (Project(tmp_path / name, pretrain=chain) for name in ("whole", "broken"))
    whole.run()
    assert run_with_a_break(broken, 9) == 4
    assert weight_files(broken.model("more")) == weight_files(whole.model("more"))


@pytest.mark.parametrize("make", [tiny_sft, tiny_ni, tiny_glue])
def test_tuning_on_the_same_data_again_draws_other_batches(tmp_path, make):
    entry = make(models=[tiny_model(tmp_path / "model", "gpt2")], steps=2, batch_size=4)
    entries = {"first": entry, "again": entry | {"models": ["first"]}}
    entries |= {"whole": entry | {"steps": None, "epochs": 1, "batch_size": 32}}
    entries |= {"after": entry | {"models": ["whole"]}}
    project = Project(tmp_path, datasets=DATASETS, finetune=entries)
    seen = rows_trained_on(project)
    assert len(set(seen["first"]) & set(seen["again"])) < 4
    assert corrected(project) == {("again", f"{entry['benchmark']}_trial")}


def test_many_passes_are_warned_of_at_planning_and_in_the_table(tmp_path, caplog):
    write_corpus(tmp_path / "few.txt", documents=4)
    blend = {"corpus": ["text", "few"], "steps": 20, "batch_size": 32, "holdout_fraction": 0.3}
    entries = {"pooled": tiny_gpt(**blend), "weighted": tiny_gpt(**blend, corpus_weights=[1, 1])}
    project = Project(tmp_path, datasets={"few": {"path": "few.txt"}}, pretrain=entries)
    project.plan()
    (warning,) = (line for line in caplog.messages if "passes over" in line)
    assert "weighted" in warning and "passes over 'few'" in warning
    project.run()
    tables = [(project.workdir / "results" / f"{name}.md").read_text() for name in entries]
    assert ["Many passes over one corpus" in table for table in tables] == [False, True]
