"""Every step type: those that all studies share, and those that the specs declare."""

import functools

from makelm.planning import cleaning, sources
from makelm.planning.graph import REPORT
from makelm.planning.instructions import HUB_METRIC
from makelm.planning.pretraining import COPY_TOKENIZER, SHARDS, TRAIN_TOKENIZER
from makelm.planning.specs import built_in_specs
from makelm.planning.steps import StepType
from makelm.planning.sweep import SELECT
from makelm.planning.token_ids import CHECK_MEGATRON

OWN_BENCHMARK = StepType(
    "own_benchmark", "evaluate", 1, "makelm.own_code.steps:score", "evaluate_own",
    batched=True, distributed=True, work="makelm.own_code.specs:count_work",
)  # fmt: skip
_SHARED = (
    sources.URL, sources.HUB_CORPUS, sources.PYTHON_DOCS, sources.HUB_MODEL, sources.HUB_TOKENIZER,
    sources.NGC_MODEL, HUB_METRIC, TRAIN_TOKENIZER, SHARDS, COPY_TOKENIZER, CHECK_MEGATRON, SELECT,
    OWN_BENCHMARK, REPORT, sources.HUB_FILES, *cleaning.STEP_TYPES,
)  # fmt: skip


@functools.cache
def step_types() -> dict[str, StepType]:
    """By the names that manifests record."""
    declared = (one for spec in built_in_specs() for one in spec.step_types)
    return {one.name: one for one in (*_SHARED, *declared)}


def step_type_named(name: str) -> StepType:
    """One that this release lacks, as in another's manifest, declares nothing."""
    return step_types().get(name) or StepType(name, "evaluate", 0, "", "")


def rules_of(stage: str) -> dict[str, bool]:
    """The stage's Snakemake rules, each with whether it stays on the login node."""
    return {
        rule: one.light
        for one in step_types().values()
        if one.stage == stage
        for rule in (one.part_rule, one.rule)
        if rule
    }
