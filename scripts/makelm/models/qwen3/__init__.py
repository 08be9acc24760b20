"""Qwen3: Llama with a norm on each head's queries and keys."""
