"""Optimus's sentence VAE: a BERT and a GPT-2, joined by a latent vector."""
