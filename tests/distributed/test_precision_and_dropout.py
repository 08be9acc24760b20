"""Engines in 16 bits, and with dropout, where only a run under the same engine can be equalled."""

import pytest
from support.engine_studies import assert_agree, every_objective, instruction_tuning, saved_weights
from support.ranks import cases_of, run_together

pytestmark = pytest.mark.slow

ENGINES = {
    "ddp": {},
    "zero1": {"engine": "zero1"},
    "zero2": {"engine": "zero2", "offload": True},
    "zero3": {"engine": "zero3"},
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
}
LOW_PRECISION = [
    *(("bf16", engine) for engine in ("ddp", "zero2", "zero3", "tensor", "pipeline")),
    *(("fp16", engine) for engine in ("tensor", "pipeline")),
    ("vae", "zero1"),
    ("frozen", "zero2"),
    ("t5", "zero2"),
]
DROPOUT = [("dropout", engine) for engine in ("tensor", "pipeline")]
STOPPED = [("bf16", "zero2"), ("bf16", "zero3"), ("fp16", "pipeline"), *DROPOUT]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    project = every_objective(folder / "study")
    pretrain, frozen = project.study["pretrain"], project.study["finetune"]["frozen"]
    tuning = instruction_tuning(folder / "instructions")
    t5 = tuning.study["finetune"]["t5"]
    tuning.study["finetune"] = {"t5": t5}
    gpt = pretrain.pop("gpt") | {"learning_rate": 0.003}
    pretrain["fp16"] = gpt | {"precision": "fp16", "batch_size": 1}
    pretrain["bf16"] = gpt | {"precision": "bf16"}
    pretrain["dropout"] = gpt | {"model": gpt["model"] | {"dropout": 0.3}}
    for entry in (pretrain["vae"], frozen, t5):
        entry.update(precision="bf16", learning_rate=0.003)
    del project.study["evaluate"]
    found, together = cases_of(project) | cases_of(tuning), []
    for entry, engine in LOW_PRECISION + DROPOUT:
        given = ENGINES[engine] | {"micro_batch_size": 2}
        found[entry, engine] = found[entry].copy(folder / f"{entry}-{engine}", **given)
        together.append(found[entry, engine])
        if (entry, engine) not in STOPPED:
            continue
        # Activations that are computed again must meet the same dropout.
        given["activation_checkpointing"] = entry == "dropout"
        stopped = found[entry].copy(folder / f"{entry}-{engine}-stopped", **given)
        found[entry, engine, "stopped"] = stopped
        together += [(stopped, 2), stopped]
    run_together(folder, 2, together)
    return found


@pytest.mark.parametrize(("entry", "engine"), LOW_PRECISION)
def test_sixteen_bits_differ_from_one_process_by_their_rounding(runs, entry, engine):
    assert_agree(runs[entry, engine], runs[entry], tolerance=0.02, relative=0.003)


@pytest.mark.parametrize(("entry", "engine"), STOPPED)
def test_a_stop_changes_no_byte(runs, entry, engine):
    assert runs[entry, engine, "stopped"].manifest.outputs == runs[entry, engine].manifest.outputs


def test_a_frozen_encoder_is_not_rounded(runs):
    start, tuned = saved_weights(runs["bert"]), saved_weights(runs["frozen", "zero2"])
    shared = start.keys() & tuned.keys()
    assert len(shared) > 30
    assert all(start[name].equal(tuned[name]) for name in shared)
