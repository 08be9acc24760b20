"""Training of the sentence VAE."""

import hashlib
import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from makelm.data.token_stream import Sequences, shard_prefixes
from makelm.data.tokenizers.sentences import TokenizerPair
from makelm.models.vae.folders import load_vae, new_vae, save_vae
from makelm.models.vae.inputs import HELD_OUT_RNG, TRAINING_RNG
from makelm.models.vae.model import SentenceVae
from makelm.models.vae.settings import HALVES
from makelm.objectives.vae.spec import VAE, Kl, Vae
from makelm.planning.model_checks import TRAINED_LENGTH
from makelm.store.context import StepContext
from makelm.store.manifest import Manifest
from makelm.training.continuation import Sampling, pretraining_order
from makelm.training.loop import seed_rng, total_steps
from makelm.training.objective import Tensors
from makelm.training.pretraining import HeldOut, run_pretraining
from makelm.training.sampling import Leg, spread
from makelm.training.sentences import (
    Autoencoding,
    SentenceBatches,
    SentenceDataLoader,
    kl_by_dimension,
    sentences_drawn,
)

log = logging.getLogger(__name__)


def beyond_free_bits(kl: Tensor, free_bits: float) -> Tensor:
    """For each sentence, the sum over those dimensions that exceed `free_bits`."""
    return kl.masked_fill(kl <= free_bits, 0.0).sum(-1)


def beta_at(kl: Kl, position: float, length: float, *, timed: bool = False) -> float:
    """The weight after `position` of `length` updates or, with `timed`, hours."""
    period = length / kl.cycles
    zero = round(period * kl.ratio_zero, 9)
    if timed:
        offset = position % period
    else:
        step, steps = int(position), int(length)
        cycle = ((step + 1) * kl.cycles - 1) // steps
        offset, zero = step - cycle * steps // kl.cycles, math.ceil(zero)
    if offset < zero:
        return 0.0
    rise = period * kl.ratio_increase
    return kl.beta * min(1.0, (offset - zero) / rise) if rise else kl.beta


class VaeLoss(Autoencoding):
    """Its targets are sentences, so all that it logs is in nats a sentence."""

    def __init__(self, model: SentenceVae, settings: Vae) -> None:
        super().__init__(model)
        self._settings, self._beta = settings, 0.0

    def begin_update(self, position: float, length: float) -> None:
        self._beta = beta_at(self._settings.kl, position, length, timed=bool(self._settings.hours))

    def forward(self, batch: Tensors) -> Tensors:
        lengths = batch["lengths"]
        shares = 1 / lengths if self._settings.length_weighting else None
        mean, log_variance = self.model.encode(batch["encoder_ids"], batch["encoder_mask"])
        latents = mean + (log_variance / 2).exp() * batch["noise"]
        total, (each,) = self.reconstruct(batch, latents[None], shares)
        kl = kl_by_dimension(mean, log_variance)
        penalty = beyond_free_bits(kl, self._settings.kl.free_bits).sum()
        return {
            "loss": total + self._beta * penalty,
            "reconstruction": each.sum(),
            "kl": kl.detach().sum(),
            "beta": torch.full_like(total, self._beta * len(each)),
            "example_loss": (each + kl.sum(1)).detach(),
            "example_targets": lengths - 1,
        }


class _HeldOutSentences(HeldOut):
    def fingerprint(self) -> str:
        """Of the text alone: models whose noise has another size are scored on the same."""
        digest = hashlib.sha256()
        for sample in self.samples:
            digest.update(self.collate([sample]).tensors["decoder_ids"].numpy().tobytes())
        return digest.hexdigest()[:20]


def pretrain(context: StepContext) -> dict[str, Any]:
    settings, seed = Vae.pick(context.settings), context.settings["seed"]
    folders = context.paths["encoder_tokenizer"], context.paths["decoder_tokenizer"]
    tokenizers = TokenizerPair.load(*folders)
    seed_rng(seed)
    if "model" in context.paths:
        model = load_vae(context.paths["model"], settings.model)
    else:
        model = new_vae(settings.model, tokenizers, context.paths, settings.positions)
    setattr(model.decoder.config, TRAINED_LENGTH, settings.sequence_length)
    train, unseen = _sentences(context, "train"), _sentences(context, "validation")
    shape = (model.latent_size,)
    order = pretraining_order(context, Sampling(VAE.name, _legs, has_rows=False), may_be_ours=True)
    batches = SentenceBatches(train, tokenizers, shape, (TRAINING_RNG, order.seed))
    feed = SentenceDataLoader(
        train[1], batches.collate, settings.batch_size, order.seed, *order.earlier
    )
    held_out = _HeldOutSentences(
        "validation",
        spread(len(unseen[1]), settings.max_eval_examples),
        SentenceBatches(unseen, tokenizers, shape, (HELD_OUT_RNG, 0)).collate,
    )
    steps = total_steps(settings, feed)
    if steps and settings.kl.beta and not beta_at(settings.kl, steps - 1, steps):
        log.warning(
            "Warning: %s: in %d updates, beta never leaves zero. Train longer, or lower "
            "'kl.cycles' or 'kl.ratio_zero'.", context.name, steps,
        )  # fmt: skip

    def save(weights: Tensors, folder: Path) -> None:
        save_vae(model, weights, tokenizers, folders, folder)

    return run_pretraining(context, settings, VaeLoss(model, settings), feed, [held_out], save)


def _sentences(context: StepContext, split: str) -> list[Sequences]:
    folders = [context.paths[role] for role in context.roles("corpus")]
    return [
        Sequences([shard for path in folders for shard in shard_prefixes(path, f"{split}.{half}")])
        for half in HALVES
    ]


def _legs(run: Manifest, seed: int, steps: int) -> list[Leg]:
    size = sum(corpus["train"]["documents"] for corpus in run.result["corpora"])
    return [Leg(seed, sentences_drawn(size, run.settings["batch_size"], steps))]
