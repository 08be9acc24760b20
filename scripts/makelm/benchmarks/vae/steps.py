"""Scores a VAE on a corpus of sentences. Estimates are in nats and in float64."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from makelm.benchmarks.vae import steps as estimates
from makelm.benchmarks.vae.spec import VaeScoring
from makelm.data.corpus.reader import Corpus
from makelm.errors import UserError
from makelm.files import write_json
from makelm.metrics.scores import make_scores, write_examples
from makelm.models.vae.folders import load_tokenizers, load_vae
from makelm.models.vae.inputs import SCORING_RNG
from makelm.models.vae.writing import Decoding, Writer, interpolate, require_room
from makelm.planning.model_checks import TRAINED_LENGTH
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.training.engines import make_engine
from makelm.training.objective import Tensors
from makelm.training.sampling import spread
from makelm.training.sentences import Autoencoding, SentenceBatches, kl_by_dimension

log = logging.getLogger(__name__)

_DRAWS_AT_ONCE = 10
_OUTPUTS = ("mean", "log_variance", "noise", "reconstruction", "log_likelihood")
_COLUMNS = ("loss", "negative_elbo", "reconstruction", "kl")
# Below this many nats, the latent tells next to nothing about its sentence.
_COLLAPSED_INFORMATION = 0.1
_INTERPOLATIONS, _IN_BETWEEN = 3, 4
_MAX_EXPONENT = 700
# Burda et al., 2016.
ACTIVE_VARIANCE = 0.01
_PAIRS_AT_ONCE = 1 << 22


def choose_sentences(context: StepContext, settings: VaeScoring) -> tuple[list[str], Counter[str]]:
    """The sentences in the corpus's order, and how many the dataset's settings dropped."""
    dropped: Counter[str] = Counter()
    count = sum(1 for _ in _read(context, settings, dropped))
    wanted = set(spread(count, settings.max_examples or count))
    texts = enumerate(_read(context, settings, Counter()))
    return [text for index, text in texts if index in wanted], dropped


def _read(context: StepContext, settings: VaeScoring, dropped: Counter[str]) -> Iterator[str]:
    limit = int((settings.holdout_fraction or 1) * 2**64)
    seen: set[int] = set()
    for text in Corpus.of_step(context).documents(dropped):
        # The hash by which preprocessing holds documents out and finds duplicates.
        digest = xxhash.xxh3_128_intdigest(text.encode())
        if digest in seen:
            dropped["duplicate"] += 1
        elif digest >> 64 < limit:
            if context.settings["deduplicate"]:
                seen.add(digest)
            yield text.strip()


class ImportanceSampling(Autoencoding):
    def forward(self, batch: Tensors) -> Tensors:
        mean, log_variance = self.model.encode(batch["encoder_ids"], batch["encoder_mask"])
        noise = batch["noise"].transpose(0, 1)
        latents = mean + (log_variance / 2).exp() * noise
        parts = [self.reconstruct(batch, part)[1] for part in latents.split(_DRAWS_AT_ONCE)]
        losses, ratios = torch.cat(parts).T, estimates.log_prior_ratio(mean, log_variance, noise).T
        return {
            "mean": mean,
            "log_variance": log_variance,
            "noise": noise[0].clone(),
            "reconstruction": losses.double().mean(1),
            "log_likelihood": estimates.log_likelihood(losses, ratios),
        }


def score(context: StepContext) -> dict[str, Any]:
    settings, split = VaeScoring.pick(context.settings), context.settings["split"]
    texts, dropped = choose_sentences(context, settings)
    if len(texts) < 2:
        hint = "Check 'documents' and 'max_words' of the dataset, and the entry's caps."
        raise UserError(f"{context.name}: scores need 2 sentences, not {len(texts)}. {hint}")
    vae, tokenizers = load_vae(context.paths["model"]), load_tokenizers(context.paths["model"])
    rows = [tokenizers.encoder.encode(texts), tokenizers.decoder.encode(texts)]
    for ids, limit in zip(rows, vae.max_lengths, strict=True):
        require_room(texts, ids, limit)
    # Before the engine takes the model, which it may divide among processes.
    interpolations = _interpolations(Writer(vae, tokenizers), texts)
    engine = make_engine(context, ImportanceSampling(vae), settings.precision)
    shape = (settings.importance_samples, vae.latent_size)
    collate = SentenceBatches(rows, tokenizers, shape, (SCORING_RNG, 0)).collate
    predicted = [len(row) + 1 for row in rows[1]]
    order = np.argsort(predicted, kind="stable")
    outputs = engine.collect(order.tolist(), collate, _OUTPUTS, settings.batch_size)
    if not engine.is_rank_zero:
        return {}
    outputs = {name: values[np.argsort(order)] for name, values in outputs.items()}
    outputs["kl"] = kl_by_dimension(outputs["mean"], outputs["log_variance"]).double().sum(1)
    values = _metrics(outputs, sum(predicted), sum(len(text.encode()) for text in texts))
    if not all(map(math.isfinite, values.values())):
        return mark_diverged(context, "its scores were not finite")
    outputs["loss"] = -outputs["log_likelihood"]
    outputs["negative_elbo"] = outputs["reconstruction"] + outputs["kl"]
    columns = {name: outputs[name].tolist() for name in _COLUMNS}
    write_examples(
        context.folder, split, {"index": range(len(texts)), "targets": predicted, **columns}
    )
    write_json(context.folder / "interpolations.json", interpolations)
    trained = getattr(vae.decoder.config, TRAINED_LENGTH, None)
    warnings = [*_collapse_warnings(values), *_length_warnings(rows, trained)]
    for warning in warnings:
        log.warning("Warning: %s: %s", context.name, warning)
    by_token = {name: values.pop(name) for name in ("perplexity", "perplexity_with_bos")}
    scores = make_scores(split, by_token, len(texts), digest_of([texts, predicted]))
    scores += make_scores(split, values, len(texts), digest_of(texts))
    return {"status": "ok", "scores": scores, "warnings": warnings, "dropped": dict(dropped)}


def _metrics(outputs: Tensors, num_predicted: int, num_bytes: int) -> dict[str, float]:
    mean, nats = outputs["mean"], -float(outputs["log_likelihood"].sum())
    reconstruction, kl = float(outputs["reconstruction"].mean()), float(outputs["kl"].mean())
    information = estimates.mutual_information(mean, outputs["log_variance"], outputs["noise"])
    units = estimates.active_units(mean)

    def perplexity(tokens: int) -> float:
        return math.exp(nats / tokens) if nats / tokens < _MAX_EXPONENT else math.inf

    return {
        "perplexity": perplexity(num_predicted),
        "perplexity_with_bos": perplexity(num_predicted + len(mean)),
        "bits_per_byte": nats / num_bytes / math.log(2),
        "negative_elbo": reconstruction + kl,
        "reconstruction": reconstruction,
        "kl": kl,
        "mutual_information": information,
        "active_units": units,
        "collapsed": units == 0 or information < _COLLAPSED_INFORMATION,
    }


def _collapse_warnings(values: dict[str, float]) -> list[str]:
    if not values["collapsed"]:
        return []
    return [
        f"The posterior has collapsed ({values['active_units']} active units, "
        f"{values['mutual_information']:z.2f} nats of mutual information): the latent says next to "
        "nothing about its sentence. Train longer, raise kl.free_bits or lower kl.beta."
    ]


def _length_warnings(rows: Sequence[Sequence[Sequence[int]]], trained: int | None) -> list[str]:
    """Training drops long sentences. Scoring keeps them, so that all models get the same ones."""
    lengths = [max(map(len, pair)) + 2 for pair in zip(*rows, strict=True)]
    if not trained or max(lengths) <= trained:
        return []
    return [
        f"{sum(length > trained for length in lengths):,} of {len(lengths):,} sentences are longer "
        f"than any that the model was trained on ({trained} tokens), and will score badly. Raise "
        "its sequence_length, or set max_words for the dataset."
    ]


def _interpolations(writer: Writer, texts: Sequence[str]) -> list[list[str]]:
    """Each list opens and closes with a sentence of the corpus; the model wrote the others."""
    ends = [texts[index] for index in spread(len(texts), 2 * _INTERPOLATIONS)]
    means = writer.encode(ends)
    return [
        [
            ends[index - 1],
            *writer.decode(interpolate(means[index - 1], means[index], _IN_BETWEEN), Decoding()),
            ends[index],
        ]
        for index in range(1, len(ends), 2)
    ]


def log_prior_ratio(mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
    """log p(z) - log q(z|x) at z = mean + deviation * noise, summed over the last axis."""
    mean, log_variance, noise = mean.double(), log_variance.double(), noise.double()
    latent = mean + (log_variance / 2).exp() * noise
    return (noise.square() + log_variance - latent.square()).sum(-1) / 2


def log_likelihood(losses: Tensor, log_ratios: Tensor) -> Tensor:
    """The importance-weighted log p(x), from -log p(x|z) and `log_prior_ratio` at each draw."""
    return (log_ratios - losses.double()).logsumexp(-1) - math.log(losses.shape[-1])


def mutual_information(mean: Tensor, log_variance: Tensor, noise: Tensor) -> float:
    """The mean of log q(z|x) - log q(z), with q(z) the mixture of all the posteriors given.

    Optimus replaces the first term by its expectation. Taking both at the same draw has the same
    expectation, varies far less, and never exceeds the logarithm of the number of sentences.
    """
    log_variance = log_variance.double()
    mean = mean.double() - mean.double().mean(0)
    precision = (-log_variance).exp()
    latent = mean + (log_variance / 2).exp() * noise.double()
    # The square is expanded, so that all pairs are one matmul.
    factors = torch.cat([-precision / 2, mean * precision], 1)
    constants = -(mean.square() * precision + log_variance).sum(1) / 2
    count, total = len(mean), 0.0
    rows = max(1, _PAIRS_AT_ONCE // count)
    for start in range(0, count, rows):
        drawn = latent[start : start + rows]
        densities = torch.cat([drawn.square(), drawn], 1) @ factors.T + constants
        total += float((densities.diagonal(start) - densities.logsumexp(1)).sum())
    return total / count + math.log(count)


def active_units(mean: Tensor) -> int:
    """The dimensions whose posterior mean varies between sentences."""
    return int((mean.double().var(0) >= ACTIVE_VARIANCE).sum())
