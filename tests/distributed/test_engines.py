"""Every engine gives what one process gives, and continues what any other has saved."""

import json

import pytest
import torch
from support.engine_studies import assert_agree, every_objective, instruction_tuning, saved_weights
from support.ranks import Case, cases_of, run_together
from transformers import AutoModelForCausalLM

# As people have it for transformers' Trainer. So low a threshold leaves no weight whole.
OWN_JSON = {
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": 1.0}},
    "train_batch_size": "auto",
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    },
}
ENGINES = {
    "ddp": {},
    "ddp-accumulating": {"micro_batch_size": 2, "activation_checkpointing": True},
    "zero1": {"engine": "zero1", "micro_batch_size": 2},
    "zero2": {"engine": "zero2"},
    "zero2-accumulating": {"engine": "zero2", "micro_batch_size": 1},
    "zero2-offload": {"engine": "zero2", "offload": True, "micro_batch_size": 2},
    "zero3": {"engine": "zero3"},
    "zero3-offload": {"engine": "zero3", "offload": True, "micro_batch_size": 2},
    "own-json": {"deepspeed_config": "own.json", "activation_checkpointing": True},
    "tensor": {"tensor_parallel_size": 2, "micro_batch_size": 3},
    "pipeline": {"pipeline_parallel_size": 2, "micro_batch_size": 2},
    "pipeline-default": {"pipeline_parallel_size": 2, "activation_checkpointing": True},
}
RUNS = [
    *(("gpt", engine) for engine in ENGINES),
    *(("llama", engine) for engine in ("ddp", "zero1", "own-json", "tensor", "pipeline")),
    *(
        (entry, engine)
        for entry in ("bert", "vae", "glue", "frozen")
        for engine in ("ddp-accumulating", "zero2-offload", "own-json")
    ),
    *(("t5", engine) for engine in ("ddp", "zero2", "own-json", "tensor")),
    *((entry, "tensor") for entry in ("t5-packed", "llama-sft", "gpt2-sft")),
    *((entry, engine) for entry in ("lora", "p-tuning") for engine in ("ddp", "zero2", "own-json")),
    *(("muon", engine) for engine in ("ddp", "zero1")),
    ("lm", "ddp"),
    ("elbo", "zero3"),
]
# The engine that is stopped after two updates, and the one that goes on. None is one process.
HANDOVERS = [
    ("gpt", "zero2", None),
    ("gpt", "own-json", None),
    ("gpt", "pipeline", "tensor"),
    ("llama", "tensor", "zero1"),
    ("vae", None, "own-json"),
    *(("muon", *pair) for pair in (("zero1", "zero1"), ("zero1", None), (None, None))),
    ("frozen", "ddp", "zero2-offload"),
    *(("gpt", same, same) for same in ("ddp", "zero2", "zero3-offload", "tensor", "pipeline")),
]
QUICK = [
    *(("gpt", name) for name in ("ddp", "zero2", "zero2-offload", "zero3", "tensor", "pipeline")),
    ("bert", "ddp-accumulating"),
    ("t5", "zero2"),
    ("t5", "tensor"),
    ("lm", "ddp"),
    ("gpt", "zero2", None),
    *(("muon", engine) for engine in ("ddp", "zero1")),
    ("muon", "zero1", "zero1"),
    ("muon", None, None),
]


def over(runs):
    """The fixture makes only those runs whose tests are selected."""
    marks = {run: () if run in QUICK else pytest.mark.slow for run in runs}
    return pytest.mark.parametrize(
        "run", [pytest.param(run, marks=marks[run], id="-".join(map(str, run))) for run in runs]
    )


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    tests = [item for item in request.session.items if item.path == request.path]
    wanted = {item.callspec.params["run"] for item in tests}
    wanted |= {run[:2] for run in wanted if run[1] and run[1:] == (run[1], run[1])}
    folder = tmp_path_factory.mktemp("engines")
    found = cases_of(every_objective(folder / "study"))
    tuning = instruction_tuning(folder / "instructions")
    for entry in tuning.study["finetune"].keys() - {"t5", *(run[0] for run in wanted)}:
        del tuning.study["finetune"][entry]
    found |= cases_of(tuning)
    (folder / "own.json").write_text(json.dumps(OWN_JSON))

    def resources(engine):
        given = dict(ENGINES.get(engine, {}))
        return given | {
            name: str(folder / given[name]) for name in given.keys() & {"deepspeed_config"}
        }

    together = []
    for entry, engine in filter(wanted.__contains__, RUNS):
        found[entry, engine] = found[entry].copy(folder / f"{entry}-{engine}", **resources(engine))
        together.append(found[entry, engine])
    for entry, first, second in filter(wanted.__contains__, HANDOVERS):
        case = found[entry].copy(folder / f"{entry}-{first}-{second}", **resources(first))
        found[entry, first, second] = Case(case.workdir, case.step, resources(second))
        if first:
            together.append((case, 2))
        else:
            case.run_here(pause_after=2)
        together += [found[entry, first, second]] if second else []
    run_together(folder, 2, together)
    return found


@over(RUNS)
def test_two_ranks_agree_with_one_process(runs, run):
    assert runs[run].manifest.resources["ranks_per_node"] == 2
    assert_agree(runs[run], runs[run[0]])


@over(HANDOVERS)
def test_a_stopped_run_goes_on_under_any_engine(runs, run):
    case, (entry, first, second) = runs[run], run
    if second is None:
        case.run_here()
    assert (case.workdir / "updates.txt").read_text() == "2"
    assert_agree(case, runs[entry])
    if first == second:
        assert case.manifest.outputs == runs[(entry, first) if first else entry].manifest.outputs


@over([("gpt", "pipeline"), ("bert", "ddp-accumulating"), ("lm", "ddp"), ("glue", "own-json")])
def test_evaluation_has_each_example_once_and_in_order(runs, run):
    (path,) = runs[run[0]].folder.glob("examples-*.jsonl")
    expected, found = (
        [json.loads(line) for line in (case.folder / path.name).read_text().splitlines()]
        for case in (runs[run[0]], runs[run])
    )
    assert len(expected) % 2 == 1
    assert found == [pytest.approx(row, rel=1e-4, abs=1e-4) for row in expected]


@over([("gpt", "zero3"), ("gpt", "tensor"), ("gpt", "pipeline")])
def test_a_divided_model_is_saved_as_one_ordinary_folder(runs, run):
    model, report = AutoModelForCausalLM.from_pretrained(
        runs[run].folder / "model", output_loading_info=True
    )
    assert not any(report.values())
    assert model.lm_head.weight is model.transformer.wte.weight


@over([("frozen", "own-json")])
def test_frozen_weights_come_through_zero_unchanged(runs, run):
    start, tuned = saved_weights(runs["bert"]), saved_weights(runs[run])
    shared = start.keys() & tuned.keys()
    assert len(shared) > 30
    assert all(torch.equal(start[name], tuned[name]) for name in shared)
