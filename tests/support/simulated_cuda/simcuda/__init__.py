"""A "cuda" device with real values, in a CPU build of torch.

Its tensors have CUDA's dispatch key, so autocast, autograd, `Module.to` and `.numpy()` act as on a
GPU, and makelm takes its GPU branches. Each kernel is the CPU's. Mixing devices raises, "nccl"
refuses host tensors, and memory is counted and can run out.

It can't show real kernels, their rounding or speed, the allocator's fragmentation, races between
streams, Triton, or real NCCL.

    SIMCUDA_CARDS    how many GPUs there are (1). Each process uses one, which it sees as cuda:0
    SIMCUDA_MEMORY   each one's memory in bytes (80 GiB)
"""

from simcuda import attention, kernels, nccl, runtime


def install():
    for part in (kernels, runtime, attention, nccl):
        part.install()
