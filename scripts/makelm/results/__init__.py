"""Scores, selections, intervals and comparisons, read from the store. Nothing here renders."""
