"""Instruction data: tasks, rows, prompts and token ids."""
