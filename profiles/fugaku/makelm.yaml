# Runs on Fugaku, or another PJM site. Edit the lines below, then: make containers PROFILE=fugaku

pjm:
  # group: hp000000               # your project; Fugaku requires it
  rscunit: rscunit_ft01
  rscgrp: small                   # 1 to 384 nodes; `partition` under resources overrides it
  variables:
    PJM_LLIO_GFSCACHE: /vol0003:/vol0004    # the volumes of the workdir, the data and makelm
  # limits: {freq: 2200}          # further -L options
  # args: [--no-check-directory]  # for a workdir outside the group's data area
container:
  runtime: singularity
  image: containers/makelm-cpu-aarch64.sif
login: {image: host, setup: []}   # x86 login nodes can't run that image: light steps use .venv
# setup: ["module load my-tools"]
env: {OMP_PROC_BIND: "FALSE"}
# trials_per_job: 4
resources:                        # default, then a stage, then stage.entry
  default: {threads: 48, memory: 24GB, time: 2h}    # a node has 48 cores and 32 GB
  pretrain: {nodes: 1, ranks_per_node: 4, threads: 12}
