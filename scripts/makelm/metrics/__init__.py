"""The metrics that benchmarks share."""
