"""Chooses the engine that the profile asks for."""

import torch

from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.study.training import Precision, Training
from makelm.training.engine import Engine
from makelm.training.objective import Objective
from makelm.training.parallel.ddp import Ddp
from makelm.training.parallel.replicas import Replicas


def make_engine(
    context: StepContext,
    objective: Objective,
    precision: Precision,
    training: Training | None = None,
) -> Engine:
    if context.resources.gpus and not torch.cuda.is_available():
        raise UserError("the profile asks for a GPU, and torch finds none. Set 'gpus: 0' there.")
    if not torch.distributed.is_initialized():
        return Engine(context, objective, precision, training)
    return (Ddp if training else Replicas)(context, objective, precision, training)
