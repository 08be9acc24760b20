"""Tensor, pipeline and data parallelism together, and ZeRO on more ranks than a batch has rows."""

import pytest
from support.engine_studies import assert_agree, every_objective
from support.ranks import Case, cases_of, run_together

pytestmark = pytest.mark.slow

ENGINES = {
    "tensor-data": {"tensor_parallel_size": 2},
    "pipeline-data": {"pipeline_parallel_size": 2, "micro_batch_size": 2},
    "tensor-pipeline": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "four-stages": {"pipeline_parallel_size": 4},
    "zero2": {"engine": "zero2"},
    "zero3": {"engine": "zero3"},
}
DIVIDED = ("tensor-data", "pipeline-data", "tensor-pipeline")
RUNS = [
    *((entry, engine) for entry in ("gpt", "llama") for engine in DIVIDED),
    ("deep", "four-stages"),
    ("frozen", "zero2"),
    ("glue", "zero3"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    project = every_objective(folder / "study")
    gpt = project.study["pretrain"]["gpt"]
    deep = {"model": gpt["model"] | {"layers": 5}, "optimizer": {"kind": "lamb", "eps": 1e-4}}
    project.study["pretrain"]["deep"] = gpt | deep
    found, together = cases_of(project), []
    for entry, engine in RUNS:
        found[entry, engine] = found[entry].copy(folder / f"{entry}-{engine}", **ENGINES[engine])
        together += [(found[entry, engine], 2), found[entry, engine]]
    stopped = found["gpt"].copy(folder / "stopped", **ENGINES["tensor-pipeline"])
    found["alone"] = Case(stopped.workdir, stopped.step)
    run_together(folder, 4, [*together, (stopped, 3)])
    return found


@pytest.mark.parametrize(("entry", "engine"), RUNS)
def test_four_ranks_with_a_stop_midway_agree_with_one_process(runs, entry, engine):
    assert_agree(runs[entry, engine], runs[entry])


def test_one_process_continues_a_model_divided_both_ways(runs):
    assert_agree(runs["alone"].run_here(), runs["gpt"])
