"""Settings of `benchmark: sft`: tuning and scoring on a user's own prompts and answers."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from makelm.config.instructions import (
    DEFAULT_TEMPLATE,
    FIELD,
    Decoding,
    EarlyStopping,
    InstructionTuning,
    Scored,
)
from makelm.config.schema import Distinct
from makelm.config.settings import InvalidSetting, OneOrMore, Settings
from makelm.config.training import Precision, Share


class SftRows(Settings):
    prompt_template: str = DEFAULT_TEMPLATE
    """How a row's fields make one text. It ends with the field that holds the answer. Rows with
    `messages` go through the model's chat template."""
    max_length: Annotated[int, Field(ge=8)] | None = None
    """Tokens in an example; for an encoder-decoder, in its prompt and in its answer. By default
    what the model takes, at most 2,048."""

    @field_validator("prompt_template")
    @classmethod
    def _ends_with_answer(cls, template: str) -> str:
        fields = list(FIELD.finditer(template))
        if len(fields) < 2 or fields[-1].end() != len(template):
            raise ValueError(
                f"name the prompt's fields, and end with the answer's, as in '{DEFAULT_TEMPLATE}'"
            )
        if fields[-1][1].lower() in (field[1].lower() for field in fields[:-1]):
            raise ValueError(f"the prompt would give away {fields[-1][0]}. Name it once")
        return template


class SftLoss(SftRows):
    """What decides a model's loss."""

    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""


class SftAnswering(Decoding, SftRows):
    """What decides a model's answers."""


class SftTuning(SftRows, InstructionTuning):
    """What decides one trial."""

    default_epochs = 1.0

    batch_size: PositiveInt = 8
    """Examples in one update, over all processes."""
    early_stopping: EarlyStopping | None = Field(default_factory=EarlyStopping)
    """Keep the weights with the best validation loss, and stop once it no longer falls: `true`
    (the default), `false` or a group of settings."""

    @model_validator(mode="after")
    def _packs_whole_examples(self) -> Self:
        if self.pack_size and self.pack_size < (self.max_length or 0):
            message = f"an example may have {self.max_length} tokens. Use that many or more"
            raise InvalidSetting("pack_size", message)
        return self


class SftSubjects(Scored):
    benchmark: Literal["sft"]
    """Your own prompts with their answers, or conversations."""
    dataset: str | None = None
    """A dataset with files or folders named `train`, `validation` and `test`, or one file to
    train on. Not needed where those three keys name the files."""
    models: Annotated[OneOrMore[str], Distinct]
    """Encoder-decoders or causal LMs: entries, `hf://namespace/name`, `ngc://org/name:version` or
    folders."""
    train: str | None = None
    """The file, or folder of files, to train on: JSONL, JSON, Parquet, CSV or TSV."""
    validation: str | None = None
    """The rows for validation loss. By default a part of the training rows."""
    test: str | None = None
    """The rows for which answers are generated and scored. By default the validation rows."""
    holdout_fraction: Share = 0.1
    """Without validation rows, the share of training prompts that is set aside as such."""
    max_eval_examples: PositiveInt | None = None
    """Score only so many validation and test rows, the same ones for every model."""


class SftFinetune(SftTuning, SftAnswering, SftSubjects):
    max_train_examples: PositiveInt | None = None
    """Train on only so many rows."""


class SftEvaluate(SftAnswering, SftSubjects):
    pass
