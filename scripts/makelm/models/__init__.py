"""Building, loading and saving models, and faster forward passes over their weights."""
