"""One folder for each pretraining objective. Its `spec.py` declares it."""
