"""`objective: vae` and `benchmark: vae`: the Optimus sentence VAE."""

from functools import partial
from typing import Any

from makelm.study.builder import Builder
from makelm.study.document import Address
from makelm.study.families import Family
from makelm.study.fan_out import Cell, Entry
from makelm.study.leaks import leak_notes
from makelm.study.pretraining import add_tokenizer, check_known_limit, plan_pretraining
from makelm.study.runs import Model, Table
from makelm.study.sources import (
    corpus_input,
    dataset_notes,
    find_dataset,
    find_models,
    listed_models,
    plugin_inputs,
)
from makelm.study.steps import Input, Kind, Requirement, Step
from makelm.study.sweep import Trial, add_score
from makelm.study.vae_models import half_of, is_vae, remember_vae
from makelm.study.vae_settings import HALVES, Vae, VaeEvaluate, VaeScoring

_PAIRS = "makelm.data.corpus.sentence_shards"
SENTENCES = Kind(
    "sentence_shards", "preprocess", 1, f"{_PAIRS}:merge_shards", "merge_shards",
    part_function=f"{_PAIRS}:tokenize_pieces", part_rule="tokenize_pieces",
)  # fmt: skip
VAE = Kind("vae", "pretrain", 1, "makelm.training.vae:pretrain", "pretrain_model", distributed=True)
SCORE = Kind(
    "vae_score", "evaluate", 1, "makelm.evaluation.vae.steps:score", "evaluate_vae",
    batched=True, distributed=True,
)  # fmt: skip

_CHECKS = "makelm.study.vae_checks"
_METRICS = (
    "perplexity", "negative_elbo", "reconstruction", "kl", "mutual_information", "active_units",
)  # fmt: skip
_LOSS_NOTE = (
    "Loss: the negative ELBO of held-out sentences (reconstruction plus the whole KL, whatever "
    "beta, free bits and length weighting are), in nats for each predicted token."
)
_SCORE_NOTES = (
    "Perplexity: importance-weighted, over the decoder's predicted tokens: the text and the end "
    "marker, not the start marker. runs.csv also has perplexity_with_bos, as Optimus counts.",
    "Negative ELBO, reconstruction, KL and mutual information are nats a sentence. Mutual "
    "information can't exceed the logarithm of the number of sentences.",
)


def _plan_training(builder: Builder, entry: Entry) -> list[Model]:
    arms = entry.arms(Vae)
    for cells in arms:
        for half in HALVES:
            if len({getattr(cell.settings.model, half) for cell in cells}) > 1:
                cure = "compare checkpoints in 'matrix', not in 'grid'."
                raise cells[-1].error(("model", half), cure)
    models = plan_pretraining(
        builder, entry, Vae, _add_trial, family="vae", notes=[_LOSS_NOTE],
        scored_on=["decoder_tokenizer"],
    )  # fmt: skip
    for model in models:
        remember_vae(builder, model)
        if any(cells[0].settings.model.encoder for cells in arms):
            # The longest input is then the checkpoint's, which only its files tell.
            builder.memo.pop(("positions", model.source), None)
    return models


def _add_trial(builder: Builder, trial: Trial) -> Step:
    cell, start = trial.cell, trial.start
    settings: Vae = cell.settings
    inputs, length = plugin_inputs(builder, cell), settings.sequence_length
    tokenizers: dict[str, Input] = {}
    requirements = []
    if start.source:
        field = ("model", "checkpoint")
        requirements.append(_whole_vae(builder, cell, field, start, length))
        check_known_limit(builder, cell, start, "sequence_length")
        inputs["model"] = start.source
        tokenizers = {half: half_of(builder, cell, field, start, half) for half in HALVES}
    for half in () if start.source else HALVES:
        if getattr(settings.model, half):
            inputs[half] = tokenizers[half] = _pretrained_half(builder, cell, half)
            arguments = {"half": half, "length": length}
            need = Requirement(half, f"{_CHECKS}:is_half", cell.place("model", half), arguments)
        else:
            own = half == "decoder" and settings.decoder_tokenizer
            name = "decoder_tokenizer" if own else "tokenizer"
            tokenizers[half] = add_tokenizer(builder, cell, name)
            function = "makelm.study.checks:has_tokenizer"
            need = Requirement(f"{half}_tokenizer", function, cell.place(name))
        requirements.append(need)
    roles = {f"{half}_tokenizer": source for half, source in tokenizers.items()}
    for index, name in enumerate(settings.corpus):
        corpus, reading = _corpus(builder, cell, ("corpus", index), name)
        shaping = {"holdout_fraction": settings.holdout_fraction, "sequence_length": length}
        shards = builder.add(SENTENCES, name, reading | shaping, {"corpus": corpus, **roles})
        inputs[f"corpus.{index}"] = shards.output()
    return builder.add(
        VAE, trial.name, settings, inputs | roles,
        extra={"seed": trial.seed}, requirements=tuple(requirements),
    )  # fmt: skip


def _pretrained_half(builder: Builder, cell: Cell[Vae], half: str) -> Input:
    field, written = ("model", half), getattr(cell.settings.model, half)
    first, *others = find_models(builder, cell, field, written)
    if others:
        cure = "Name an entry with one arm and one seed, or a folder in results/models."
        raise cell.error(field, f"'{written}' stands for {len(others) + 1} models. {cure}")
    check_known_limit(builder, cell, first, "sequence_length")
    assert first.source
    return half_of(builder, cell, field, first, half) if is_vae(builder, first) else first.source


def _whole_vae(
    builder: Builder, cell: Cell[Any], field: Address, model: Model, length: int | None = None
) -> Requirement:
    if not is_vae(builder, model):
        cure = "Name an entry with 'objective: vae', or the folder that one saved."
        if length:
            cure += " A BERT goes under 'model.encoder', and a GPT-2 under 'model.decoder'."
        raise cell.error(field, f"'{model.name}' is no VAE. {cure}")
    place = f"{cell.place(*field)}: {model.name}"
    return Requirement("model", f"{_CHECKS}:is_whole_vae", place, {"length": length})


def _corpus(
    builder: Builder, cell: Cell[Any], field: Address, name: str
) -> tuple[Input, dict[str, Any]]:
    dataset = find_dataset(builder, cell, field, name)
    reading = dataset.reading() | {"deduplicate": dataset.deduplicate}
    return corpus_input(builder, cell, field, name), reading


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    datasets, leaks = [], []
    for cell in entry.scored_cells(VaeEvaluate):
        settings = cell.settings
        split = "validation" if settings.holdout_fraction else "test"
        models = listed_models(builder, cell)
        for model in models:
            add_score(
                builder, cell, model, partial(_add_score_step, builder, cell, model, split),
                task=settings.dataset, columns=[(split, metric) for metric in _METRICS],
            )  # fmt: skip
        datasets.append(settings.dataset)
        leaks += leak_notes(builder, cell, models, [settings.dataset])
    notes = (*_SCORE_NOTES, *dict.fromkeys(leaks), *dataset_notes(builder, datasets))
    builder.tables.append(Table(entry.name, "evaluate", "vae", notes))
    return []


def _add_score_step(
    builder: Builder, cell: Cell[VaeEvaluate], model: Model, split: str, name: str
) -> Step:
    requirement = _whole_vae(builder, cell, ("models",), model)
    corpus, reading = _corpus(builder, cell, ("dataset",), cell.settings.dataset)
    assert model.source
    return builder.add(
        SCORE, name, VaeScoring.pick(cell.settings), {"model": model.source, "corpus": corpus},
        extra=reading | {"split": split}, requirements=(requirement,),
    )  # fmt: skip


FAMILIES = [Family("pretrain", Vae, _plan_training), Family("evaluate", VaeEvaluate, _plan_scores)]
