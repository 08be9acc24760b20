"""makelm beside its peers, on the same input in the same run. See docs/performance.md."""
