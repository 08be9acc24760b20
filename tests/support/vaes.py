"""Tiny VAE entries, and a project with a corpus of sentences for them."""

import functools

import torch
from support.studies import Project
from torch.nn import functional
from transformers import BertConfig, BertModel, DynamicCache, GPT2Config, GPT2LMHeadModel

from makelm.data.tokenizers.sentences import SentenceTokenizer, TokenizerPair
from makelm.models.vae.model import SentenceVae
from makelm.training.sentences import SentenceBatches

KNOWN = [
    "the cat likes green apples.",
    "our teacher avoids the dull road.",
    "the old farmer remembers a song.",
    "this film watches a terrible cat.",
    "birds sing.",
    "rain falls on the hills.",
    "nobody came to the party.",
    "she reads old letters.",
    "we walk home at night.",
]
HELD_OUT = [
    "a dog finds the great river.",
    "my friend paints a good story.",
    "trains run late in winter.",
]
"""By their hash, at a `holdout_fraction` of 0.25."""


def tiny_vae(**changes):
    return {
        "objective": "vae",
        "corpus": "sentences",
        "tokenizer": {"train": "wordpiece", "vocab_size": 128},
        "decoder_tokenizer": {"train": "bpe", "vocab_size": 360},
        "model": {"layers": 1, "hidden_size": 16, "heads": 2, "latent_size": 4},
        "sequence_length": 32,
        "batch_size": 8,
        "steps": 8,
        "learning_rate": 1e-2,
        "holdout_fraction": 0.1,
        "kl": {"cycles": 1},
        **changes,
    }


def tiny_scoring(**changes):
    return {
        "benchmark": "vae",
        "dataset": "sentences",
        "models": ["vae"],
        "max_examples": 12,
        "importance_samples": 13,
        **changes,
    }


def vae_project(folder, **sections):
    datasets = {"sentences": {"path": "corpus.txt", "documents": "sentences"}}
    return Project(folder, **sections | {"datasets": datasets | sections.get("datasets", {})})


@functools.cache
def trained_vaes(temporary_folder):
    """A project whose VAE has learnt `KNOWN` by heart at beta 0, and ignores its latent at 8."""
    model = {"layers": 1, "hidden_size": 32, "heads": 2, "latent_size": 8, "dropout": 0}
    vae = tiny_vae(
        model=model | {"max_positions": 32, "init_std": 0.15}, batch_size=16, steps=150,
        holdout_fraction=0.25, kl={"cycles": 1, "ratio_zero": 0, "ratio_increase": 0},
        matrix={"kl.beta": [0, 8]},
    )  # fmt: skip
    folder = temporary_folder / "vaes"
    project = vae_project(folder, pretrain={"vae": vae}, evaluate={"latent": tiny_scoring()})
    project.corpus.write_text(" ".join(KNOWN + HELD_OUT))
    project.run()
    return project


def bare_vae(injection="both", latent_size=3):
    """Without tokenizers or dropout, for ids under 20, with weights large enough to matter."""
    torch.manual_seed(0)
    shape = {"vocab_size": 20, "num_attention_heads": 2, "initializer_range": 0.3}
    encoder = BertModel(
        BertConfig(hidden_size=8, num_hidden_layers=1, intermediate_size=8, **shape)
    )
    decoder = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=2, **shape))
    return SentenceVae(encoder, decoder, latent_size, injection).eval()


def bare_batch(rows, noise_shape):
    """`rows` in both tokenizations, between the markers 1 and 2."""
    markers = SentenceTokenizer(None, 1, 2)
    batches = SentenceBatches([rows, rows], TokenizerPair(markers, markers), noise_shape, (0, 0))
    return batches.collate(range(len(rows))).tensors


def transformers_logits(vae, latent, ids):
    """Optimus's two injections, through transformers' own cache and input embeddings."""
    gpt, cache = vae.decoder, DynamicCache()
    inputs = gpt.transformer.wte(ids)
    if "embedding" in vae.latent:
        inputs = inputs + (latent @ vae.latent["embedding"].weight.T)[:, None]
    if "memory" in vae.latent:
        slices = (latent @ vae.latent["memory"].weight.T).split(gpt.config.n_embd, 1)
        for layer, memory in enumerate(slices):
            by_head = memory.view(len(ids), gpt.config.n_head, 1, -1)
            cache.update(by_head, by_head, layer)
    return gpt(inputs_embeds=inputs, cache=cache).logits


def transformers_nats(vae, latents, row):
    """-log p(row | z) for each latent, with the markers of `bare_batch`."""
    ids = torch.tensor([[1, *row, 2]]).expand(len(latents), -1)
    logits = transformers_logits(vae, latents, ids[:, :-1])
    return functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none").sum(1)
