"""`benchmark: qa`: tunes and scores models that mark a question's answer in a passage."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from makelm.config.head_tuning import HeadTuning, ScoredFiles, TunedFiles, WindowScoring
from makelm.config.settings import Settings
from makelm.metrics.metric import Metric
from makelm.planning.head_tuning import FileBenchmark
from makelm.planning.specs import BenchmarkSpec, ExampleTexts
from makelm.planning.steps import Reuse, StepType

_FILES, _STEPS = "makelm.benchmarks.qa.questions", "makelm.benchmarks.qa.steps"
_WORK = "makelm.cost.head_tuning"
PREPARE = StepType(
    "qa_questions", "preprocess", 1, f"{_FILES}:prepare", "prepare_task",
    light=True, batched=True, work=f"{_WORK}:count_reading",
)  # fmt: skip
TUNE = StepType(
    "qa_trial", "finetune", 1, f"{_STEPS}:tune", "finetune_qa",
    batched=True, distributed=True, work=f"{_WORK}:count_window_tuning", produces="classifier",
    reuse=Reuse(model_defaults=("dropout",)),
)  # fmt: skip
SCORE = StepType(
    "qa_score", "evaluate", 1, f"{_STEPS}:score", "evaluate_qa",
    batched=True, distributed=True, work=f"{_WORK}:count_window_scoring",
)  # fmt: skip
# A passage's questions stand or fall together, so comparisons resample passages.
METRICS = (
    Metric("f1", higher_is_better=True, title="F1", group="passage"),
    Metric("exact_match", higher_is_better=True, group="passage"),
)
_NOTE = (
    "Scored as SQuAD's official script does: that of 2.0 for a file with unanswerable questions, "
    "and else that of 1.1."
)


class Benchmark(Settings):
    benchmark: Literal["qa"]
    """Answer spans, from SQuAD 1.1 or 2.0 files, or from the hub's rows in JSONL or Parquet."""


class Scoring(WindowScoring):
    """What decides a model's answers."""

    max_length: Annotated[int, Field(ge=16)] = 384
    """Tokens in one window, with the question. A longer passage goes through in several."""
    max_answer_length: PositiveInt = 30
    """Tokens in the longest answer that the model may give."""
    no_answer_threshold: float = 0.0
    """Where a file has unanswerable questions, a model gives no answer if its logits for that
    beat the best span's by more than this."""


class Tuning(Scoring, HeadTuning):
    """What decides one trial."""


class QaFinetune(Tuning, TunedFiles, Benchmark):
    pass


class QaEvaluate(Scoring, ScoredFiles, Benchmark):
    pass


_PLANNER = FileBenchmark(
    name="qa", head="span head", class_suffix="ForQuestionAnswering",
    prepare=PREPARE, tune=TUNE, tuning=Tuning, score=SCORE, scoring=Scoring,
    metrics=lambda _: tuple(metric.name for metric in METRICS), note=lambda _: _NOTE,
)  # fmt: skip
SPEC = BenchmarkSpec(
    sections=_PLANNER.sections(QaFinetune, QaEvaluate),
    step_types=(PREPARE, TUNE, SCORE),
    metrics=METRICS,
    example_texts=ExampleTexts(
        "task", f"{_FILES}:texts_of", "makelm.data.labelled.prepared:describe"
    ),
)
