"""Turns a user's class into the spec that a built-in would declare."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

from pydantic import BeforeValidator, PositiveInt, create_model

from makelm.config.schema import Distinct, FanOut
from makelm.config.settings import OneOrMore, Settings
from makelm.config.training import Precision
from makelm.cost.nodes import Node
from makelm.cost.work import BYTES_PER_SCORED_EXAMPLE, Work, WorkCounter
from makelm.errors import UserError, suggest
from makelm.metrics.metric import Aggregate, Metric
from makelm.own_code.base import Benchmark, Objective, Plugin
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.flops import decoder_flops
from makelm.planning.instructions import model_inputs
from makelm.planning.runs import Model, Table
from makelm.planning.sources import (
    by_suffix,
    code_inputs,
    dataset_notes,
    dataset_place,
    listed_models,
    local_input,
)
from makelm.planning.specs import SELECTORS, BenchmarkSpec, EntrySpec, ObjectiveSpec, Section
from makelm.planning.step_types import OWN_BENCHMARK
from makelm.planning.steps import Input, Requirement, Step
from makelm.planning.sweep import add_score
from makelm.plugins import load_plugin

P = TypeVar("P", bound=Plugin)
SPLIT = "test"
_AS_INPUTS = {"benchmark", "dataset", "models"}


class OwnBenchmark(Settings):
    benchmark: str
    dataset: str
    models: Annotated[OneOrMore[str], Distinct]
    max_examples: PositiveInt | None = None
    batch_size: PositiveInt = 16
    precision: Precision = "auto"


def own_spec(builder: Builder, entry: Entry, file: str, name: str) -> EntrySpec:
    selector = SELECTORS[entry.section]
    place = entry.document.place((*entry.address, selector))
    code = code_inputs(builder, file, name, selector, place)
    try:
        if entry.section == "finetune":
            raise UserError(
                "your own benchmark scores models as they are. Put it under 'evaluate'."
            )
        path = Path(code[selector].root)
        if entry.section == "pretrain":
            return _objective_spec(own_class(path, name, Objective), name)
        return _benchmark_spec(own_class(path, name, Benchmark), name, dict(code))
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def own_class(path: Path, name: str, base: type[P]) -> type[P]:
    found = load_plugin(path, name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{path}: derive {name} from makelm.{base.__name__}.")
    methods = ("loss",) if base is Objective else ("score", "score_batch")
    if all(getattr(found, method) is getattr(base, method) for method in methods):
        raise UserError(f"{path}: give {name} the method '{methods[0]}'.")
    return found


def _with_fields(own: type[Plugin], usual: type[Settings], **fields: Any) -> type[Settings]:
    taken = {*usual.model_fields, *FanOut.model_fields, "seed", "plugin", "rows_encoding"}
    for name in own.model_fields.keys() & taken:
        raise UserError(
            f"{own.__name__} has a field '{name}', as every such entry does. Rename it."
        )
    return cast(type[Settings], create_model(own.__name__, __base__=(own, usual), **fields))


def _objective_spec(own: type[Objective], name: str) -> ObjectiveSpec:
    """Its steps are the base's, with the user's file as one more input."""
    bases = {key: one for key, one in ObjectiveSpec.all_built_in().items() if one.takes_own_loss}
    if own.base not in bases:
        raise UserError(f"'{own.base}' can't be the base of {name}. {suggest(own.base, bases)}")
    section = bases[own.base].sections["pretrain"]
    settings = _with_fields(
        own,
        section.settings,
        objective=(Annotated[str, BeforeValidator(lambda _: own.base)], ...),
        plugin=(Annotated[str, BeforeValidator(lambda _: name)], name),
    )

    def plan(builder: Builder, entry: Entry) -> list[Model]:
        models = section.plan(builder, replace(entry, settings_class=settings))
        table = builder.tables[-1]
        note = f"Trained with the loss of {name}. The held-out loss is that of '{own.base}'."
        builder.tables[-1] = replace(table, notes=(*table.notes, note))
        return models

    return ObjectiveSpec(sections={"pretrain": Section(settings, plan, section.idle)})


def _benchmark_spec(own: type[Benchmark], name: str, code: dict[str, Input]) -> BenchmarkSpec:
    _check_metrics(own, name)
    settings = _with_fields(own, OwnBenchmark)

    def add_step(builder: Builder, config: Config[Any], model: Model, title: str) -> Step:
        rows, encoding = _rows_input(builder, config)
        place = f"{config.place('models')}: {model.name}"
        return builder.add(
            OWN_BENCHMARK, title, config.settings.model_dump(mode="json", exclude=_AS_INPUTS),
            {"rows": rows, **model_inputs(builder, model), **code},
            extra={"plugin": name, "rows_encoding": encoding},
            requirements=(Requirement("model", "makelm.planning.model_checks:is_model", place),),
        )  # fmt: skip

    def plan(builder: Builder, entry: Entry) -> list[Model]:
        configs, columns = (
            entry.scored_configs(settings),
            [(SPLIT, one.name) for one in own.metrics],
        )
        for config in configs:
            for model in listed_models(builder, config):
                add = partial(add_step, builder, config, model)
                add_score(builder, config, model, add, task="all", columns=columns)
        named = builder.study.datasets.keys() & {
            vars(config.settings)["dataset"] for config in configs
        }
        notes = [" ".join((own.__doc__ or "").split()), *dataset_notes(builder, sorted(named))]
        declared = {"metrics": list(map(asdict, own.metrics))}
        builder.tables.append(
            Table(entry.name, "evaluate", name, tuple(filter(None, notes)), extras=declared)
        )
        return []

    return BenchmarkSpec(sections={"evaluate": Section(settings, plan)})


def _check_metrics(own: type[Benchmark], name: str) -> None:
    metrics = own.metrics if isinstance(own.metrics, list | tuple) else ()
    if not metrics or not all(isinstance(metric, Metric) for metric in metrics):
        raise UserError(f"give {name} 'metrics': a list of makelm.Metric.")
    if len({metric.name for metric in metrics}) < len(metrics):
        raise UserError(f"two metrics of {name} have one name. Rename one.")
    known = [one for one in get_args(Aggregate) if one != "proportional"]
    for metric in metrics:
        if metric.aggregate not in known:
            hint = suggest(metric.aggregate, known)
            raise UserError(f"{metric.name} has the aggregate '{metric.aggregate}'. {hint}")
        if len(metric.inputs) != (count := 1 if metric.aggregate == "mean" else 2):
            raise UserError(f"'{metric.aggregate}' takes {count} 'columns'. Name {metric.name}'s.")
        if metric.group and metric.aggregate not in ("mean", "ratio", "exp_ratio"):
            raise UserError(
                f"'{metric.aggregate}' is resampled by rows, so {metric.name} can't have a "
                "'group'. Remove it, or take the 'mean' of whether each row is right."
            )


def _rows_input(builder: Builder, config: Config[Any]) -> tuple[Input, str | None]:
    """A dataset's file with its encoding, or the file that the entry names itself."""
    written, place, encoding = config.settings.dataset, config.place("dataset"), None
    if dataset := builder.study.datasets.get(written):
        place, encoding = dataset_place(builder, written), dataset.encoding
        written = dataset.path
    if not written or builder.document.resolve(written).is_dir():
        raise UserError(f"{place}: this benchmark reads one file. Name it as the 'path'.")
    return local_input(builder, written, place, tag=by_suffix), encoding


def count_work(counter: WorkCounter, node: Node) -> Work:
    text = counter.texts.unread(node, "rows")
    count = min(text.count, node.settings["max_examples"] or text.count)
    each = decoder_flops(counter.models.of(node).shapes[0], max(1, round(text.length)))
    counter.assumptions["one forward pass over each row of your own benchmark"] = None
    flops = count * text.length * (each.layers + each.head)
    return Work(BYTES_PER_SCORED_EXAMPLE * count, scoring_flops=flops)
