"""Benchmarks: their trials, metrics and selection."""
