"""Looks for benchmarks' examples in pretraining corpora."""
