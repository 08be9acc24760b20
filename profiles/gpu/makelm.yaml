# Runs on this machine's NVIDIA GPUs.

gpu_groups: auto                  # all visible GPUs; or ids: [0, 1]; or groups: [[0, 1], [2, 3]]
# container: {runtime: docker, image: makelm-cuda}    # from `make containers PROFILE=gpu`
# trials_per_job: 4               # trials that share a process; by default spread over the GPUs
# jobs_per_gpu: 4                 # small trials that share a GPU; by default each has its own
resources:                        # default, then a stage, then stage.entry
  default: {memory: 16GB}         # `gpus` is 1, or the size of the smallest group
  # pretrain: {gpus: 2, engine: zero2, micro_batch_size: 16}
