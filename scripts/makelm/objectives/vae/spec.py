"""`objective: vae`: the Optimus sentence VAE."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from makelm.config.settings import InvalidSetting, Keying, Settings
from makelm.cost.nodes import Node
from makelm.cost.work import Pace, Work, WorkCounter
from makelm.models.vae.settings import HALVES, VaeArchitecture
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.flops import decoder_flops, encoder_flops
from makelm.planning.idle_settings import idle_when
from makelm.planning.pretraining import (
    AnyTokenizer,
    Pretraining,
    add_tokenizer,
    check_known_limit,
    plan_pretraining,
)
from makelm.planning.runs import Model
from makelm.planning.sources import corpus_with_reading, find_models, plugin_inputs
from makelm.planning.specs import ObjectiveSpec, Section
from makelm.planning.steps import Input, Requirement, Step, StepType
from makelm.planning.sweep import Trial
from makelm.planning.vae_models import half_of, is_vae, vae_requirement

Ratio = Annotated[float, Field(ge=0, le=1)]
_PAIRS = "makelm.objectives.vae.shards"
SENTENCES = StepType(
    "sentence_shards", "preprocess", 1, f"{_PAIRS}:merge_shards", "merge_shards",
    part_function=f"{_PAIRS}:tokenize_pieces", part_rule="tokenize_pieces",
    work="makelm.cost.work:count_shards",
)  # fmt: skip
VAE = StepType(
    "vae", "pretrain", 1, "makelm.objectives.vae.steps:pretrain", "pretrain_model",
    distributed=True, work=f"{__name__}:count_work", produces="VAE",
    parallelism=(),
)  # fmt: skip

_LOSS_NOTE = (
    "Loss: the negative ELBO of held-out sentences (reconstruction plus the whole KL, whatever "
    "beta, free bits and length weighting are), in nats for each predicted token."
)


class Kl(Settings):
    beta: NonNegativeFloat = 1.0
    """The weight that the KL term reaches in each cycle. 0 trains a noisy autoencoder."""
    cycles: PositiveInt = 10
    """How often in the run the weight starts again from zero."""
    ratio_zero: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of a cycle with weight zero. With both ratios at 0 the weight is constant."""
    ratio_increase: Ratio = 0.25
    """The share of a cycle over which the weight then rises to `beta`."""
    free_bits: NonNegativeFloat = 0.0
    """A dimension whose KL for a sentence is at most so many nats costs nothing."""

    @model_validator(mode="after")
    def _fits_a_cycle(self) -> Self:
        if round(self.ratio_zero + self.ratio_increase, 9) > 1:
            room = f"{1 - self.ratio_zero:g}"
            message = f"'ratio_zero' leaves {room} of the cycle to reach beta. Use {room} or less"
            raise InvalidSetting("ratio_increase", message)
        return self


class Vae(Pretraining):
    objective: Literal["vae"]
    """Encode each sentence into a Gaussian latent and decode it again, as Optimus does."""
    model: VaeArchitecture
    """A size, or a group of settings."""
    tokenizer: Annotated[AnyTokenizer | None, Keying.NEVER] = None
    """For the halves without a checkpoint: a hub name, a folder, or `{train: ...}`."""
    decoder_tokenizer: Annotated[AnyTokenizer | None, Keying.NEVER] = None
    """Another tokenizer for the decoder, where both halves are built from scratch."""
    sequence_length: Annotated[int, Field(ge=4)] = 128
    """A sentence of more tokens in either tokenizer, its two markers included, is dropped."""
    learning_rate: PositiveFloat = 5e-5
    """The peak rate. The default is Optimus's, for pretrained halves."""
    kl: Kl = Field(default_factory=Kl)
    """The weight of the KL term over the run, and free bits."""
    length_weighting: bool = False
    """Divide each sentence's reconstruction loss by its length, markers included."""

    @property
    def usual_length(self) -> int:
        return 20

    @property
    def planned_steps(self) -> int | None:
        return self.steps

    @model_validator(mode="after")
    def _has_countable_budget(self) -> Self:
        if self.flops:
            raise InvalidSetting("flops", "a VAE's FLOPs are not counted. Use another budget")
        return self

    @model_validator(mode="after")
    def _has_no_idle_tokenizer(self) -> Self:
        model = self.model
        if self.decoder_tokenizer and (model.checkpoint or model.encoder or model.decoder):
            hint = "Name the one of a new half as 'tokenizer'"
            raise InvalidSetting("decoder_tokenizer", f"a checkpoint brings its own. {hint}")
        return self


def _plan_training(builder: Builder, entry: Entry) -> list[Model]:
    arms = entry.arms(Vae)
    for configs in arms:
        for half in HALVES:
            if len({getattr(config.settings.model, half) for config in configs}) > 1:
                hint = "compare checkpoints in 'matrix', not in 'grid'."
                raise configs[-1].error(("model", half), hint)
    models = plan_pretraining(
        builder, entry, Vae, _add_trial, notes=[_LOSS_NOTE],
        scored_on=["decoder_tokenizer"],
    )  # fmt: skip
    for model in models:
        if any(configs[0].settings.model.encoder for configs in arms):
            # The longest input is then the checkpoint's, which only its files tell.
            builder.memo.pop(("positions", model.source), None)
    return models


def _add_trial(builder: Builder, trial: Trial) -> Step:
    config, start = trial.config, trial.start
    settings: Vae = config.settings
    inputs, length = plugin_inputs(builder, config), settings.sequence_length
    tokenizers: dict[str, Input] = {}
    requirements = []
    if start.source:
        field = ("model", "checkpoint")
        requirements.append(vae_requirement(config, field, start, length))
        check_known_limit(builder, config, start, "sequence_length")
        inputs["model"] = start.source
        tokenizers = {half: half_of(builder, config, field, start, half) for half in HALVES}
    for half in () if start.source else HALVES:
        if getattr(settings.model, half):
            inputs[half] = tokenizers[half] = _pretrained_half(builder, config, half)
            arguments = {"half": half, "length": length}
            need = Requirement(
                half, "makelm.planning.vae_models:is_half", config.place("model", half), arguments
            )
        else:
            own = half == "decoder" and settings.decoder_tokenizer
            name = "decoder_tokenizer" if own else "tokenizer"
            tokenizers[half] = add_tokenizer(builder, config, name)
            function = "makelm.planning.model_checks:has_tokenizer"
            need = Requirement(f"{half}_tokenizer", function, config.place(name))
        requirements.append(need)
    roles = {f"{half}_tokenizer": source for half, source in tokenizers.items()}
    for index, name in enumerate(settings.corpus):
        corpus, reading = corpus_with_reading(builder, config, ("corpus", index), name)
        shaping = {"holdout_fraction": settings.holdout_fraction, "sequence_length": length}
        shards = builder.add(SENTENCES, name, reading | shaping, {"corpus": corpus, **roles})
        inputs[f"corpus.{index}"] = shards.output()
    return builder.add(
        VAE, trial.name, settings, inputs | roles,
        extra={"seed": trial.seed}, requirements=tuple(requirements),
    )  # fmt: skip


def _pretrained_half(builder: Builder, config: Config[Vae], half: str) -> Input:
    field, written = ("model", half), getattr(config.settings.model, half)
    first, *others = find_models(builder, config, field, written)
    if others:
        hint = "Name an entry with one arm and one seed, or a folder in results/models."
        raise config.error(field, f"'{written}' stands for {len(others) + 1} models. {hint}")
    check_known_limit(builder, config, first, "sequence_length")
    assert first.source
    return half_of(builder, config, field, first, half) if is_vae(first) else first.source


_IDLE = (
    idle_when(
        "kl.cycles",
        "the weight is constant",
        lambda given: not (given.kl.beta and (given.kl.ratio_zero or given.kl.ratio_increase)),
    ),
    *(
        idle_when(f"kl.{name}", "'beta' is 0", lambda given: not given.kl.beta)
        for name in ("ratio_zero", "ratio_increase", "free_bits")
    ),
)


def count_work(counter: WorkCounter, node: Node) -> Work:
    encoder, decoder = counter.models.of(node).shapes

    def pace(node: Node) -> Pace:
        text = counter.corpora(node, "train")
        return Pace.of(node, text.count, min(text.length + 1, node.settings["sequence_length"]))

    return counter.training(
        node, pace, lambda row: [decoder_flops(decoder, row), encoder_flops(encoder, row, 0.0)]
    )


SPEC = ObjectiveSpec(
    sections={"pretrain": Section(Vae, _plan_training, _IDLE)},
    step_types=(SENTENCES, VAE),
    # A low beta lets the KL term of the held-out loss grow, by design.
    fit_term="reconstruction",
)
