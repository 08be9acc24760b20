"""Answers to prompts, and their scores."""
