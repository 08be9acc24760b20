"""From a plan to Snakemake jobs, and the worker that runs one. Imports nothing heavy."""
