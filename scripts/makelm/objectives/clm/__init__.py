"""Causal-LM pretraining."""
