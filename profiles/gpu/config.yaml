# Snakemake's settings for one machine with GPUs. makelm's own are in makelm.yaml.
cores: all
scheduler: greedy
