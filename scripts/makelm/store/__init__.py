"""Finished steps on disk, and which steps are still missing. Imports nothing heavy."""
