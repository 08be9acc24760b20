# Runs on a Slurm cluster. Edit the lines below, then: make containers PROFILE=slurm

container:
  runtime: apptainer              # or singularity
  image: containers/makelm-cuda.sif   # or a registry reference
  # binds: [/data]                # the workdir and the study's files are mounted anyway
# setup: ["module load apptainer"]
# env: {NCCL_SOCKET_IFNAME: ib0}
# gpu_type: a100
# slurm: {omit: [mem, gres]}      # for a site that rejects these options of sbatch
# trials_per_job: 4
resources:                        # default, then a stage, then stage.entry
  default:
    # partition: cpu
    # account: my-project
    threads: 4                    # for each process
    memory_per_rank: 16GB         # for each process; or `memory`, for each node
    time: 2h                      # for each job; training goes on in as many as it needs
  pretrain: {gpus: 1, time: 12h}  # or: {partition: gpu, nodes: 2, gpus: 8, engine: zero2}
  finetune: {gpus: 1}
  evaluate: {gpus: 1}
