# Runs on this machine's CPU cores.

# trials_per_job: 4               # trials that share a process; by default spread over the cores
resources:                        # default, then a stage, then stage.entry
  default: {memory: 4GB}
  # preprocess: {jobs: 8}         # parallel jobs for each corpus
  # pretrain: {threads: 8, micro_batch_size: 16}
