"""`benchmark: tagging`: tunes and scores models that give each word a tag."""

from typing import Annotated, Literal

from makelm.config.head_tuning import HeadTuning, ScoredFiles, TunedFiles, WindowScoring
from makelm.config.schema import Distinct
from makelm.config.settings import Settings
from makelm.metrics.metric import Metric
from makelm.planning.head_tuning import FileBenchmark
from makelm.planning.specs import BenchmarkSpec, ExampleTexts
from makelm.planning.steps import Reuse, StepType

_FILES, _STEPS = "makelm.benchmarks.tagging.sentences", "makelm.benchmarks.tagging.steps"
_WORK = "makelm.cost.head_tuning"
PREPARE = StepType(
    "tagging_sentences", "preprocess", 1, f"{_FILES}:prepare", "prepare_task",
    light=True, batched=True, work=f"{_WORK}:count_reading",
)  # fmt: skip
TUNE = StepType(
    "tagging_trial", "finetune", 1, f"{_STEPS}:tune", "finetune_tagging",
    batched=True, distributed=True, work=f"{_WORK}:count_window_tuning", produces="classifier",
    reuse=Reuse(model_defaults=("dropout",)),
)  # fmt: skip
SCORE = StepType(
    "tagging_score", "evaluate", 1, f"{_STEPS}:score", "evaluate_tagging",
    batched=True, distributed=True, work=f"{_WORK}:count_window_scoring",
)  # fmt: skip


def _share(name: str, part: str, whole: str, title: str = "", scale: float = 100) -> Metric:
    return Metric(
        name, higher_is_better=True, title=title, aggregate="ratio", columns=(part, whole),
        scale=scale,
    )  # fmt: skip


METRICS = {
    "entity": (
        # The harmonic mean of precision and recall is 2 * correct / (true + predicted).
        _share("f1", "correct_entities", "true_and_predicted", "F1", scale=200),
        _share("precision", "correct_entities", "predicted_entities"),
        _share("recall", "correct_entities", "true_entities"),
    ),
    "word": (_share("accuracy", "correct_words", "num_words", "acc"),),
}
_NOTES = {
    "entity": "An entity counts if its type and both ends are right, as in seqeval's default mode.",
    "word": "Accuracy is the share of words with the right tag.",
}


class Reading(Settings):
    benchmark: Literal["tagging"]
    """A tag for each word, from CoNLL columns, JSON, JSONL or Parquet."""
    level: Literal["entity", "word"] = "entity"
    """Score whole entities, from tags such as `B-PER`, or each word, as for parts of speech."""
    word_column: str | None = None
    """Its name or, in CoNLL columns, its number from 1. By default `tokens`, or the first."""
    tag_column: str | None = None
    """Its name or, in CoNLL columns, its number from 1. By default `ner_tags`, or the last."""
    labels: Annotated[list[str], Distinct] | None = None
    """The tags, in the order of their ids. By default those in the training file."""


class Tuning(WindowScoring, HeadTuning):
    """What decides one trial."""


class Scoring(WindowScoring):
    label_names: list[str] | None = None
    """The tag that each of the model's outputs means, if its config.json has none or others."""


class TaggingFinetune(Tuning, TunedFiles, Reading):
    pass


class TaggingEvaluate(Scoring, ScoredFiles, Reading):
    pass


_PLANNER = FileBenchmark(
    name="tagging", head="tagging head", class_suffix="ForTokenClassification",
    prepare=PREPARE, reading=("level", "word_column", "tag_column", "labels"),
    tune=TUNE, tuning=Tuning, score=SCORE, scoring=Scoring,
    metrics=lambda given: tuple(metric.name for metric in METRICS[given.level]),
    note=lambda given: _NOTES[given.level],
)  # fmt: skip
SPEC = BenchmarkSpec(
    sections=_PLANNER.sections(TaggingFinetune, TaggingEvaluate),
    step_types=(PREPARE, TUNE, SCORE),
    metrics=(*METRICS["entity"], *METRICS["word"]),
    example_texts=ExampleTexts(
        "task", f"{_FILES}:texts_of", "makelm.data.labelled.prepared:describe"
    ),
)
