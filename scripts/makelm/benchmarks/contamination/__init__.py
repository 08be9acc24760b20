"""Searches corpora for other benchmarks' examples."""
