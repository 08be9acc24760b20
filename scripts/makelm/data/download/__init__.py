"""The download steps: the only code that touches the network."""
