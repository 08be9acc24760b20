"""`makelm doctor --train`: runs every step type on this machine's devices, and times them.

It needs neither a network nor Snakemake. The steps run in child processes, so that a hang or a
crash in a driver ends in a report too.
"""
