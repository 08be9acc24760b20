"""Chooses the engine that the profile asks for."""

import os

from torch import distributed

from makelm.config.deepspeed_settings import uses_deepspeed
from makelm.config.training import Precision, Training
from makelm.store.context import StepContext
from makelm.training.engine import Engine
from makelm.training.gpu.availability import require_usable_gpu
from makelm.training.objective import LossModule


def make_engine(
    context: StepContext,
    objective: LossModule,
    precision: Precision,
    training: Training | None = None,
) -> Engine:
    """From here on the objective's weights may be divided: reach them through the engine alone."""
    resources, arguments = context.resources, (context, objective, precision, training)
    if resources.gpus:
        require_usable_gpu()
    if training and uses_deepspeed(resources) and training.optimizer.kind == "muon":
        from makelm.training.parallel.sharded_muon import ShardedMuon

        return ShardedMuon(*arguments)
    if training and uses_deepspeed(resources):
        from makelm.training.parallel.zero import Zero

        if not distributed.is_initialized():
            _start_group_of_one(gpus=bool(resources.gpus))
        return Zero(*arguments)
    if resources.num_ranks == 1:
        return Engine(*arguments)
    if not training:
        from makelm.training.parallel.replicas import Replicas

        return Replicas(*arguments)
    if resources.model_ranks > 1:
        from makelm.training.parallel.model_parallel import ModelParallel

        return ModelParallel(*arguments)
    from makelm.training.parallel.replicas import Ddp

    return Ddp(*arguments)


def _start_group_of_one(*, gpus: bool) -> None:
    """DeepSpeed needs a process group even where it only offloads."""
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()  # type: ignore[attr-defined]
    distributed.init_process_group("nccl" if gpus else "gloo", store=store, rank=0, world_size=1)
