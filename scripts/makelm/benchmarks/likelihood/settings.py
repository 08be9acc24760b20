"""What an entry with `benchmark: likelihood` takes, and what defines a task."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from makelm.config.schema import Distinct, Name, Seed
from makelm.config.settings import InvalidSetting, Keying, OneOrMore, Settings
from makelm.config.training import Precision


class Prompt(Settings):
    """How a row becomes a question. The `doc_to_` fields take a column's name or a template."""

    doc_to_text: str = ""
    """The question: a column's name, or a Jinja template such as `"Q: {{question}}\\nA:"`."""
    doc_to_choice: str | list[str] | None = None
    """The choices: a list of texts or templates, or a column or template that gives a list. Without
    them the answer is a text, and is right if each of its tokens is the most likely one."""
    doc_to_target: NonNegativeInt | str
    """The answer: the right choice's text, its letter, or its position from 0."""
    choice_is_context: bool = False
    """The choices come first and `doc_to_text` is scored after each, as in WinoGrande."""
    description: str = ""
    """A template for what stands before the shots and the question."""
    target_delimiter: str = " "
    """Between a question and its answer. Without choices, only if no white space is there yet."""
    fewshot_delimiter: str = "\n\n"
    """After each shot."""
    doc_to_decontamination_query: str | None = None
    """What `benchmark: contamination` looks for. By default the question, or else the answer."""

    @model_validator(mode="after")
    def _has_choices_to_put_first(self) -> Self:
        if self.choice_is_context and not (self.doc_to_choice and self.doc_to_text):
            raise InvalidSetting("choice_is_context", "it needs 'doc_to_choice' and 'doc_to_text'")
        return self


class CustomTask(Prompt):
    test: str | None = None
    """The file of rows to score: CSV, TSV, JSON, JSONL or Parquet."""
    train: str | None = None
    """The file to take shots from. By default they are other rows of `test`."""
    encoding: str | None = None
    """The files' encoding, such as `cp1252`."""
    dataset_path: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+(@[\w./-]+)?$")] | None = None
    """In place of files, a hub dataset, as `namespace/name[@revision]`."""
    dataset_name: str | None = None
    """Its subset."""
    test_split: str = "test"
    """Its split to score."""
    fewshot_split: str | None = None
    """Its split to take shots from."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.test) == bool(self.dataset_path):
            raise ValueError("a task needs either 'test', a file, or 'dataset_path', on the hub")
        of_hub, of_files = ("dataset_name", "test_split", "fewshot_split"), ("train", "encoding")
        source, others = ("dataset_path", of_hub) if self.test else ("test", of_files)
        for name in self.model_fields_set.intersection(others):
            raise InvalidSetting(name, f"'{name}' goes only with '{source}'. Remove it")
        return self


class Scoring(Settings):
    max_length: Annotated[int, Field(ge=4)] | None = None
    """The most tokens that a model sees at once; a longer context loses its beginning. By default
    the length that each model was trained on, or else all its positions."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""


class Likelihood(Scoring):
    benchmark: Literal["likelihood"]
    """Answer each question with the choice that the model finds most likely."""
    models: Annotated[OneOrMore[str], Distinct, Keying.NEVER]
    """Causal, masked or encoder-decoder LMs: entries, `hf://namespace/name`, or folders."""
    tasks: Annotated[OneOrMore[str], Distinct] | None = None
    """Such as `hellaswag`, `arc_easy` or `blimp`. By default the `custom_tasks`."""
    custom_tasks: dict[Name, CustomTask] = Field(default_factory=dict)
    """Your own tasks, by name."""
    dataset: Annotated[str | None, Keying.NEVER] = None
    """The publishers' files, in a folder for each task. By default tasks come from the hub."""
    shots: NonNegativeInt = 0
    """Solved examples before each question."""
    shot_seed: Seed = 1234
    """Draws them. All models get the same ones."""
    max_examples: PositiveInt | None = None
    """Score only the first so many of each task, BLiMP paradigm and MMLU subject."""
