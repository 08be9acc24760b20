"""`benchmark: vae`: a sentence VAE's perplexity, and its use of the latent space."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import PositiveInt

from makelm.config.schema import Distinct
from makelm.config.settings import Keying, OneOrMore, Settings
from makelm.config.training import Precision, Share
from makelm.cost.nodes import Node
from makelm.cost.work import BYTES_PER_SCORED_EXAMPLE, Work, WorkCounter
from makelm.files import read_json
from makelm.metrics.metric import BITS_PER_BYTE, PERPLEXITY, Metric
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.flops import decoder_flops
from makelm.planning.pretraining_checks import leak_notes
from makelm.planning.runs import Model, Table
from makelm.planning.sources import corpus_with_reading, dataset_notes, listed_models
from makelm.planning.specs import BenchmarkSpec, Excerpts, Section
from makelm.planning.steps import Step, StepType
from makelm.planning.sweep import add_score
from makelm.planning.vae_models import vae_requirement

SCORE = StepType(
    "vae_score", "evaluate", 1, "makelm.benchmarks.vae.steps:score", "evaluate_vae",
    batched=True, distributed=True, work=f"{__name__}:count_work",
)  # fmt: skip
_METRICS = (
    PERPLEXITY,
    Metric("negative_elbo", higher_is_better=False, title="negative ELBO"),
    Metric("reconstruction", higher_is_better=False),
    Metric("kl", higher_is_better=None, title="KL"),
    Metric("mutual_information", higher_is_better=True, title="MI", aggregate=None),
    Metric("active_units", higher_is_better=True, aggregate=None),
)
_SCORE_NOTES = (
    "Perplexity: importance-weighted, over the decoder's predicted tokens: the text and the end "
    "marker, not the start marker. runs.csv also has perplexity_with_bos, as Optimus counts.",
    "Negative ELBO, reconstruction, KL and mutual information are nats a sentence. Mutual "
    "information can't exceed the logarithm of the number of sentences.",
)


class VaeScoring(Settings):
    """What decides a VAE's scores on a corpus."""

    max_examples: PositiveInt | None = None
    """Score only so many sentences, spread evenly, the same ones for every model."""
    holdout_fraction: Share | None = None
    """Score only the sentences that pretraining with this `holdout_fraction` keeps out."""
    importance_samples: PositiveInt = 100
    """Draws from each sentence's posterior."""
    batch_size: Annotated[PositiveInt, Keying.NEVER] = 16
    """Sentences at a time, each with up to ten draws. It changes scores only by rounding."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""


class VaeEvaluate(VaeScoring):
    benchmark: Literal["vae"]
    """Importance-weighted perplexity, and how much a VAE uses its latent."""
    dataset: str
    """The corpus to score. Each of its documents is one sentence."""
    models: Annotated[OneOrMore[str], Distinct]
    """Entries with `objective: vae`, or folders that they saved."""


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    datasets, leaks = [], []
    for config in entry.scored_configs(VaeEvaluate):
        settings = config.settings
        split = "validation" if settings.holdout_fraction else "test"
        models = listed_models(builder, config)
        for model in models:
            add_score(
                builder, config, model, partial(_add_score_step, builder, config, model, split),
                task=settings.dataset, columns=[(split, metric.name) for metric in _METRICS],
            )  # fmt: skip
        datasets.append(settings.dataset)
        leaks += leak_notes(builder, config, models, [settings.dataset])
    notes = (*_SCORE_NOTES, *dict.fromkeys(leaks), *dataset_notes(builder, datasets))
    builder.tables.append(Table(entry.name, "evaluate", "vae", notes))
    return []


def _add_score_step(
    builder: Builder, config: Config[VaeEvaluate], model: Model, split: str, name: str
) -> Step:
    requirement = vae_requirement(config, ("models",), model)
    corpus, reading = corpus_with_reading(builder, config, ("dataset",), config.settings.dataset)
    assert model.source
    return builder.add(
        SCORE, name, VaeScoring.pick(config.settings), {"model": model.source, "corpus": corpus},
        extra=reading | {"split": split}, requirements=(requirement,),
    )  # fmt: skip


def count_work(counter: WorkCounter, node: Node) -> Work:
    settings, text = node.settings, counter.texts.unread(node, "corpus")
    count = text.count * (settings["holdout_fraction"] or 1)
    count = min(count, settings["max_examples"] or count)
    decoder = counter.models.of_source(node.inputs["model"]).shapes[-1]
    each = decoder_flops(decoder, round(text.length))
    tokens = count * (text.length + 1) * settings["importance_samples"]
    return Work(BYTES_PER_SCORED_EXAMPLE * count, scoring_flops=tokens * (each.layers + each.head))


def _interpolations(folder: Path, _: str) -> tuple[str, list[list[str]]]:
    path = folder / "interpolations.json"
    return "", read_json(path) if path.exists() else []


SPEC = BenchmarkSpec(
    sections={"evaluate": Section(VaeEvaluate, _plan_scores)},
    step_types=(SCORE,),
    metrics=(*_METRICS, BITS_PER_BYTE),
    reads_corpus=True,
    excerpts=Excerpts(
        "Interpolations",
        "The first and last sentences are from the corpus. The model wrote the others from latents "
        "in between.",
        _interpolations,
    ),
)
