"""Tiny VAE entries, and a project with a corpus of sentences for them."""

from support.studies import Project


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
