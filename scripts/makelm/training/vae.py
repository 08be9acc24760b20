"""Training of the sentence VAE."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from makelm.data.sentence_tokenizers import TokenizerPair
from makelm.data.sequences import Sequences
from makelm.data.token_stream import shard_prefixes
from makelm.models.head_loss import HeadLoss
from makelm.models.vae import SentenceVae
from makelm.models.vae_folders import load_vae, new_vae, save_vae
from makelm.store.context import StepContext
from makelm.study.entries.clm import TRAINED_LENGTH
from makelm.study.vae_settings import HALVES, Vae
from makelm.training.kl import beta_at, beyond_free_bits, kl_by_dimension
from makelm.training.loop import seed_draws, total_steps
from makelm.training.objective import Objective, Tensors
from makelm.training.pretraining import HeldOut, run_pretraining
from makelm.training.sampling import spread
from makelm.training.sentences import HELD_OUT_DRAWS, TRAINING_DRAWS, SentenceBatches, SentenceFeed

log = logging.getLogger(__name__)


class Autoencoding(Objective):
    """What training and scoring share: the decoder's loss, given latents."""

    def __init__(self, model: SentenceVae) -> None:
        super().__init__(model)
        self.head_loss = HeadLoss(model.decoder.get_output_embeddings())

    def reconstruct(
        self, batch: Tensors, latents: Tensor, shares: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """For latents of (draws, sentences, size): the summed loss, and (draws, sentences) losses.

        Only the sum has a gradient. `shares` weights the sentences in it.
        """
        ids, slots, draws = batch["decoder_ids"], batch["slots"], len(latents)
        states = self.model.decode(latents.flatten(0, 1), ids[:, :-1].repeat(draws, 1))
        scored = states.view(draws, -1, states.shape[-1]).index_select(1, slots).flatten(0, 1)
        targets = ids[:, 1:].flatten()[slots].repeat(draws)
        if shares is not None:
            shares = shares[slots // (ids.shape[1] - 1)].repeat(draws)
        total, each = self.head_loss(scored, targets, shares)
        table = each.new_zeros(draws, ids[:, 1:].numel()).index_copy(1, slots, each.view(draws, -1))
        return total, table.view(draws, len(ids), -1).sum(2)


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
    seed_draws(seed)
    if "model" in context.paths:
        model = load_vae(context.paths["model"], settings.model)
    else:
        model = new_vae(settings.model, tokenizers, context.paths, settings.positions)
    setattr(model.decoder.config, TRAINED_LENGTH, settings.sequence_length)
    train, unseen = _sentences(context, "train"), _sentences(context, "validation")
    shape = (model.latent_size,)
    batches = SentenceBatches(train, tokenizers, shape, (TRAINING_DRAWS, seed))
    feed = SentenceFeed(train[1], batches.collate, settings.batch_size, seed)
    held_out = _HeldOutSentences(
        "validation",
        spread(len(unseen[1]), settings.max_eval_examples),
        SentenceBatches(unseen, tokenizers, shape, (HELD_OUT_DRAWS, 0)).collate,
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
