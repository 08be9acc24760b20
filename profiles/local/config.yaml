# Snakemake's settings for one machine. makelm's own are in makelm.yaml.
cores: all
scheduler: greedy
