"""Supervised fine-tuning on a user's own prompts and answers."""
