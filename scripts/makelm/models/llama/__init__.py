"""Llama-style models: rotary positions, RMS norms and a gated feed-forward layer."""
