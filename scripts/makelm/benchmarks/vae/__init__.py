"""Scores of a sentence VAE."""
