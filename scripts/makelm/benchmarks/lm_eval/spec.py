"""`benchmark: lm_eval`: any task of lm-evaluation-harness, run by the harness itself."""

from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from makelm.config.schema import Distinct, Seed
from makelm.config.settings import Keying, OneOrMore, Settings
from makelm.config.training import Precision
from makelm.cost.nodes import Node, Unknown
from makelm.cost.work import Work, WorkCounter
from makelm.errors import UserError
from makelm.metrics.metric import Metric
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.idle_settings import idle_when
from makelm.planning.instructions import model_inputs, text_requirement
from makelm.planning.runs import Model, Table
from makelm.planning.sources import download_step_type, listed_models, local_input
from makelm.planning.specs import BenchmarkSpec, Section
from makelm.planning.steps import Input, Step, StepType
from makelm.planning.sweep import add_score

_FOLDER = "makelm.benchmarks.lm_eval"
FETCH = download_step_type("lm_eval_data", f"{_FOLDER}.data:download_task", "download_dataset")
SCORE = StepType(
    "lm_eval", "evaluate", 1, f"{_FOLDER}.steps:score", "evaluate_lm_eval",
    batched=True, distributed=True, work=f"{__name__}:count_work",
)  # fmt: skip
INSTALL = "Install it with: pip install 'lm-eval>=0.4.13,<0.5'"
SHARES = ("acc", "exact_match")
"""How the names of the metrics begin that tables show from 0 to 100."""
_LOWER_IS_BETTER = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")


class LmEval(Settings):
    benchmark: Literal["lm_eval"]
    """Run tasks through lm-evaluation-harness, which the extra `lm-eval` installs."""
    models: Annotated[OneOrMore[str], Distinct, Keying.NEVER]
    """Causal or encoder-decoder LMs: entries, `hf://namespace/name`, or folders."""
    tasks: Annotated[OneOrMore[str], Distinct, Keying.NEVER]
    """The harness's tasks, or its groups that have a score of their own."""
    include_path: Annotated[str | None, Keying.NEVER] = None
    """A folder with your own task files, and their code and data. All of it enters the key."""
    shots: NonNegativeInt | None = None
    """The harness's `num_fewshot`. By default each task's own."""
    shot_seed: Seed = 1234
    """Draws the shots."""
    max_examples: PositiveInt | None = None
    """The harness's `limit`: only the first so many examples of each task."""
    max_length: Annotated[int, Field(ge=4)] | None = None
    """The most tokens that a model sees at once. By default the length that it was trained on, or
    else the harness's choice."""
    batch_size: PositiveInt = 8
    """Requests in a forward pass, on each rank."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""


def harness_version() -> str | None:
    try:
        return metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        return None


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    if not (version := harness_version()):
        message = f"this benchmark needs lm-evaluation-harness. {INSTALL}"
        raise entry.document.error((*entry.address, "benchmark"), message)
    for config in entry.scored_configs(LmEval):
        models, own = listed_models(builder, config), {}
        if written := config.settings.include_path:
            own["include"] = local_input(
                builder, written, config.place("include_path"), _task_files
            )
        for task in config.settings.tasks:
            about = {"task": task, "harness": version}
            inputs = own | {"data": builder.add(FETCH, task, about, own).output()}
            for model in models:
                add_step = partial(_add_step, builder, config, model, inputs, about)
                # Only the harness can tell a task's split and metrics.
                add_score(builder, config, model, add_step, task=task, columns=())
    note = (
        f"Scored by lm-evaluation-harness {version}. Accuracies and exact match are from 0 to 100, "
        "and other metrics on the harness's own scale."
    )
    builder.tables.append(Table(entry.name, "evaluate", "lm_eval", (note,)))
    return []


def _task_files(folder: Path) -> list[Path]:
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    kept = [one for one in names if not any(p[0] == "." or p == "__pycache__" for p in one.parts)]
    if not any(name.suffix == ".yaml" for name in kept):
        raise UserError(f"{folder} is no folder with task files. They end in .yaml.")
    if any(name.parts[-2:] == ("results", "runs.csv") for name in kept):
        raise UserError(f"{folder} holds a workdir. Give the tasks a folder of their own.")
    return [folder / name for name in kept]


def _add_step(
    builder: Builder, config: Config[LmEval], model: Model, inputs: dict[str, Input],
    about: dict[str, Any], name: str,
) -> Step:  # fmt: skip
    if model.source is None:
        raise config.error("models", f"'{model.name}' has no weights. Name a language model.")
    lengths = {"max_length": config.settings.max_length or 0}
    requirement = text_requirement(builder, config, model, lengths, to_tune=False)
    return builder.add(
        SCORE, name, config.settings, model_inputs(builder, model) | inputs, extra=about,
        requirements=(requirement,),
    )  # fmt: skip


def count_work(_counter: WorkCounter, node: Node) -> Work:
    raise Unknown(f"only the harness knows what {node.settings['task']} asks of a model")


class _Spec(BenchmarkSpec):
    def metric(self, name: str) -> Metric:
        """The harness has hundreds. One that is no mean of its column just isn't resampled."""
        if name.startswith(SHARES):
            return Metric(name, higher_is_better=True, title=name)
        if name == "perplexity":  # Its column has log-likelihoods.
            return Metric(name, higher_is_better=False, aggregate="exp_ratio", columns=("loss",))
        is_better = False if name in _LOWER_IS_BETTER else None
        return Metric(name, higher_is_better=is_better, title=name, digits=4)


_IDLE = (idle_when("shot_seed", "no shots are drawn", lambda given: given.shots == 0),)

SPEC = _Spec(
    sections={"evaluate": Section(LmEval, _plan, _IDLE)},
    step_types=(FETCH, SCORE),
    count_tasks=lambda entry: max(1, len(entry.listed("tasks"))),
)
