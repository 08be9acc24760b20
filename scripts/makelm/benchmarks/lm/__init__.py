"""Perplexity on a corpus."""
