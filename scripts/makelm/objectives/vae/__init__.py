"""Training of the sentence VAE."""
