"""What a profile gives to a job. None of it enters keys."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from makelm.config.settings import Settings, parse_megabytes, parse_seconds


class Resources(Settings):
    threads: PositiveInt | None = None
    """CPU threads. By default the cores are divided among the study's steps of that kind."""
    memory: str = "4GB"
    """Memory on each node, such as `16GB`. Preprocessing sizes its buffers to stay under it."""
    memory_per_rank: str | None = None
    """Makes `memory` this much for each of a node's processes, unless `memory` is set beside it or
    under a more specific name."""
    time: str = "1h"
    """Time to ask of a scheduler, such as `30m` or `24h`."""
    gpus: NonNegativeInt = 0
    """GPUs on each node."""
    jobs_per_gpu: PositiveInt = 1
    """Jobs that share one local GPU, each with an equal part of its memory. For small trials."""
    nodes: PositiveInt = 1
    """Nodes for one job."""
    ranks_per_node: PositiveInt | None = None
    """Processes on each node. By default one for each GPU, or one. `threads` is for each."""
    partition: str | None = None
    """The scheduler's queue: a Slurm partition, or a PJM resource group."""
    account: str | None = None
    """The Slurm account, or the PJM group, to charge."""
    timeout: str | None = None
    """A cap on one step's time over all its jobs. At the cap it saves a checkpoint and fails."""
    micro_batch_size: PositiveInt | None = None
    """Examples in one forward pass on one process. By default its whole share of the batch. It is
    halved whenever a GPU runs out of memory."""
    jobs: PositiveInt | None = None
    """Parallel jobs for a step that can be split, such as tokenizing a corpus."""
    engine: Literal["ddp", "zero1", "zero2", "zero3"] = "ddp"
    """How processes share training. `ddp` gives each a whole copy. DeepSpeed's ZeRO divides the
    optimizer's state (`zero1`), also the gradients (`zero2`), and also the weights (`zero3`)."""
    offload: bool = False
    """Under ZeRO, keep the optimizer's state in host memory; under `zero3` the weights too."""
    deepspeed_config: str | None = None
    """Your own DeepSpeed JSON, for its ZeRO and communication settings. It can't change what the
    study sets. A relative path starts at the profile's folder."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, in place of keeping its activations."""
    compile: bool | None = None
    """Train through `torch.compile`, which needs a C compiler where the job runs. By default only
    long pretraining of BERT, GPT-2 and Llama on GPUs does."""
    deterministic: bool = False
    """Use only deterministic kernels, so that a run on GPUs repeats bit for bit. It is slower."""
    tf32: bool = True
    """Let GPUs train with TF32 matmuls where the precision is `fp32`. Scoring never uses them."""
    tensor_parallel_size: PositiveInt = 1
    """Processes that divide each layer's heads and feed-forward width among them."""
    pipeline_parallel_size: PositiveInt = 1
    """Processes that each hold a run of the model's layers."""
    peak_tflops: PositiveFloat | None = None
    """One process's peak TFLOP/s, for MFU on a device whose peak makelm doesn't know."""

    @field_validator("memory", "memory_per_rank")
    @classmethod
    def _is_memory(cls, value: str | None) -> str | None:
        if value is not None:
            parse_megabytes(value)
        return value

    @field_validator("time", "timeout")
    @classmethod
    def _is_duration(cls, value: str | None) -> str | None:
        if value is not None:
            parse_seconds(value)
        return value

    def with_memory_for_its_ranks(self) -> Self:
        if self.memory_per_rank is None:
            return self
        megabytes = parse_megabytes(self.memory_per_rank) * self.local_ranks
        return self.model_copy(update={"memory": f"{megabytes}MB"})

    @property
    def memory_mb(self) -> int:
        return parse_megabytes(self.memory)

    @property
    def time_seconds(self) -> int:
        return parse_seconds(self.time)

    @property
    def local_ranks(self) -> int:
        return self.ranks_per_node or max(1, self.gpus)

    @property
    def num_ranks(self) -> int:
        return self.nodes * self.local_ranks

    @property
    def model_ranks(self) -> int:
        """The processes that hold one copy of the model between them."""
        return self.tensor_parallel_size * self.pipeline_parallel_size
