"""One folder for each benchmark. Its `spec.py` declares it."""
