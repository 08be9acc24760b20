"""A key changes with what decides the output, and with nothing else."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.studies import tiny_bert

from makelm.planning.graph import build_graph

DECIDING = st.fixed_dictionaries(
    {
        "learning_rate": st.floats(1e-7, 1),
        "weight_decay": st.sampled_from([0, 0.01, 1]),
        "steps": st.integers(1, 10**9),
        "batch_size": st.integers(1, 4096),
        "optimizer": st.sampled_from(["adamw", "lamb", "sgd"]),
        "seeds": st.integers(0, 2**32 - 1),
    }
)
NAMES = st.text("abcé_1", min_size=1, max_size=6)
FEW = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def key_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")

    def key_of(entry, name="bert", file="corpus.txt", text="some text"):
        (folder / file).write_text(text)
        study = {"datasets": {name: {"path": file}}, "pretrain": {name: entry | {"corpus": name}}}
        (folder / "study.yaml").write_text(json.dumps(study))
        steps = build_graph(folder / "study.yaml", folder / "work").steps
        (key,) = [key for key, step in steps.items() if step.kind.stage == "pretrain"]
        return key

    return key_of


@FEW
@given(DECIDING, NAMES, st.integers(1, 100), st.randoms(use_true_random=False))
def test_names_paths_order_spelling_and_logging_stay_out(key_of, values, name, interval, random):
    entry = tiny_bert(**values)
    other = dict(random.sample(sorted(entry.items()), len(entry))) | {
        "steps": float(values["steps"]),
        "weight_decay": float(values["weight_decay"]),
        "optimizer": {"kind": values["optimizer"].upper()},
        "seeds": [values["seeds"]],
        "log_interval": interval,
        "checkpoint_interval": interval,
        "mask_probability": 0.15,
    }
    assert key_of(other, name, f"{name} moved.txt") == key_of(entry)


@FEW
@given(DECIDING, DECIDING, st.data())
def test_any_one_deciding_setting_changes_the_key(key_of, values, others, data):
    name = data.draw(st.sampled_from(sorted(values)))
    changed = values | {name: others[name]}
    assert (key_of(tiny_bert(**changed)) == key_of(tiny_bert(**values))) == (changed == values)


@FEW
@given(st.lists(st.text("ab \n", max_size=3), min_size=2, max_size=2))
def test_the_corpus_enters_by_content(key_of, texts):
    keys = {key_of(tiny_bert(), text=f"x{text}") for text in texts}
    assert len(keys) == len(set(texts))
