"""Scores sentence VAEs, and writes with them."""
