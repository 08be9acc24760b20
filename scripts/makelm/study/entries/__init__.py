"""One module for each objective or benchmark: its settings and the steps that it needs."""
