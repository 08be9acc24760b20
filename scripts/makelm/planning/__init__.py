"""Expands a study into keyed steps. Works offline, and imports nothing heavy."""
