"""Tuning on prompts with their answers."""
