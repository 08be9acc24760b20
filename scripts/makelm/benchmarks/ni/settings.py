"""Settings of `benchmark: ni`. Training defaults are those of Tk-Instruct's reference job."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from makelm.benchmarks.ni.tasks import task_name
from makelm.config.instructions import Decoding, InstructionTuning, Scored
from makelm.config.schema import Distinct
from makelm.config.settings import InvalidSetting, OneOrMore, Settings
from makelm.config.training import Schedule

BASELINES = ("copy_input", "copy_demo")
TRACKS = ("default", "xlingual")
XLINGUAL_TOKENIZER = "hf://openai-community/gpt2"
TaskNames = Annotated[OneOrMore[Annotated[str, AfterValidator(task_name)]], Distinct]


class Encoding(Settings):
    add_task_name: bool = False
    """Begin with the task's name."""
    add_task_definition: bool = True
    """Give the task's definition."""
    num_pos_examples: NonNegativeInt = 0
    """Positive examples to show, as far as they fit."""
    num_neg_examples: NonNegativeInt = 0
    """Negative examples to show, as far as they fit."""
    add_explanation: bool = False
    """Give each example's explanation."""
    tk_instruct: bool = False
    """Train on Tk-Instruct's mix of five encodings. Scored prompts follow the other flags."""


class NiPrompts(Settings):
    encoding: Encoding = Field(default_factory=Encoding)
    """What a prompt holds besides the instance's input."""
    max_source_length: Annotated[int, Field(ge=8)] = 1024
    """Tokens in a prompt. A longer one loses its end, as in Tk-Instruct, and is counted."""
    max_target_length: Annotated[int, Field(ge=2)] = 128
    """Tokens in an answer."""


class NiAnswering(Decoding, NiPrompts):
    """What decides a model's answers."""


class NiTuning(NiPrompts, InstructionTuning):
    """What decides one trial."""

    default_epochs = 2.0

    batch_size: PositiveInt = 16
    """Examples in one update, over all processes."""
    learning_rate: PositiveFloat = 5e-5
    """The peak rate."""
    schedule: Schedule = Field(default_factory=lambda: Schedule(kind="constant", warmup_fraction=0))
    """A name, or a group of settings. Left out altogether, it is constant without warmup."""
    weight_decay: NonNegativeFloat = 0.0
    """Applied to matrices, never to biases or norms."""

    @model_validator(mode="after")
    def _packs_whole_prompts(self) -> Self:
        if self.pack_size and self.pack_size < self.max_source_length:
            message = f"a prompt may have {self.max_source_length} tokens. Use that many or more"
            raise InvalidSetting("pack_size", message)
        return self


class NiSubjects(Scored):
    benchmark: Literal["ni"]
    """Super-NaturalInstructions: follow the instructions of tasks that were not trained on."""
    dataset: str | None = None
    """The dataset with the folders `tasks` and `splits`. By default the official collection, of
    which the tasks in use are downloaded."""
    models: Annotated[OneOrMore[str], Distinct]
    """Encoder-decoders or causal LMs: entries, `hf://namespace/name`, `ngc://org/name:version` or
    folders. Under `evaluate` also the baselines `copy_input` and `copy_demo`."""
    track: Literal["default", "xlingual"] = "default"
    """The English or the cross-lingual track: its lists of tasks, and its tokens for ROUGE."""
    splits: str | None = None
    """A folder with `train_tasks.txt` and `test_tasks.txt`. By default the dataset's
    `splits/TRACK`."""
    tasks: TaskNames | None = None
    """The tasks to score. By default those in `test_tasks.txt`."""
    max_eval_instances_per_task: PositiveInt | None = 100
    """Instances of each test task, drawn from its first 100, and of each validation task."""


class NiFinetune(NiTuning, NiAnswering, NiSubjects):
    train_tasks: TaskNames | None = None
    """The tasks to train on. By default those in `train_tasks.txt`."""
    validation_tasks: TaskNames | None = None
    """Tasks kept out of training, whose loss serves a `grid` and `early_stopping`. By default
    those in `dev_tasks.txt`, if there is one."""
    max_instances_per_task: PositiveInt | None = 100
    """Instances of each training task; `null` takes all."""


class NiEvaluate(NiAnswering, NiSubjects):
    @model_validator(mode="after")
    def _has_one_encoding(self) -> Self:
        if self.encoding.tk_instruct:
            message = "the mix is for training, since random prompts make scores vary. Remove it"
            raise InvalidSetting("encoding.tk_instruct", message)
        return self
