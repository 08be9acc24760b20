"""Looks after a workdir: what it is doing, what is damaged, and what can go."""
