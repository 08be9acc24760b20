"""Perplexity and bits per byte of causal LMs."""
