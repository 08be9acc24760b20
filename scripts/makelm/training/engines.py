"""Chooses the engine that the profile asks for."""

import torch

from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.study.training import Precision, Training
from makelm.training.engine import Engine
from makelm.training.objective import Objective


def make_engine(
    context: StepContext,
    objective: Objective,
    precision: Precision,
    training: Training | None = None,
) -> Engine:
    if context.resources.gpus and not torch.cuda.is_available():
        raise UserError("the profile asks for a GPU, and torch finds none. Set 'gpus: 0' there.")
    return Engine(context, objective, precision, training)
