"""What Snakemake sees of a launch, and the supervision of its executors."""
