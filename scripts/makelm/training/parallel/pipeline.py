"""Pipeline parallelism for causal LMs, on the one-forward-one-backward schedule of torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from makelm.training.causal_lm import CausalLm
from makelm.training.objective import Tensors
from makelm.training.parallel.replicas import only_sums


class Stage(nn.Module):
    """This process's run of layers. The first stage also embeds, and the last has the head."""

    def __init__(self, objective: CausalLm, mesh: DeviceMesh, autocast: Callable[[], Any]) -> None:
        super().__init__()
        self._objective, self._group, self._autocast = objective, mesh.get_group(), autocast
        self._index, self._count = mesh.get_local_rank(), mesh.size()
        self._is_first, self._is_last = self._index == 0, self._index == self._count - 1
        self._blocks = self._blocks_of(self._index)
        self._width = objective.model.config.hidden_size
        self._schedule: Any = None

    def holders(self) -> dict[nn.Parameter, list[int]]:
        """The stages that need each weight. Tied embeddings are on the first and the last."""
        model = self._objective.model
        body = model.base_model
        embeddings = [module for module in body.children() if isinstance(module, nn.Embedding)]
        holders: dict[nn.Parameter, list[int]] = {weight: [] for weight in model.parameters()}
        for index in range(self._count):
            for module in self._blocks_of(index) + (embeddings if index == 0 else []):
                for weight in module.parameters():
                    holders[weight].append(index)
        head = set(model.get_output_embeddings().parameters())
        for weight, stages in holders.items():
            if not stages or weight in head:
                stages.append(self._count - 1)
        return holders

    def _blocks_of(self, index: int) -> list[nn.Module]:
        # Spare layers go to the earlier stages, since the last has the head to compute.
        blocks = list(self._objective.blocks)
        start, end = (-(-len(blocks) * bound // self._count) for bound in (index, index + 1))
        return blocks[start:end]

    def forward(self, values: Tensor) -> Tensor:
        with self._autocast():
            states = self._objective.embed({"input_ids": values}) if self._is_first else values
            for block in self._blocks:
                states = self._objective.run_block(block, states)
        return states

    def train_on(
        self, batches: list[Tensors], rows: int, weigh: Callable[[int, Tensor], Tensor]
    ) -> list[Tensors]:
        """Forward and backward. `weigh` gives what to differentiate, from a batch's number and
        loss. The last stage returns each batch's sums."""
        self._batches, self._weigh = batches, weigh
        self._sums: list[Tensors] = []
        # The schedule takes micro-batches of one shape. The head drops the rows that are added.
        ids = [batch["input_ids"] for batch in batches]
        ids = [nn.functional.pad(own, (0, 0, 0, rows - len(own))) for own in ids]
        self._schedule = self._schedule or self._make_schedule(ids[0], len(batches))
        inputs = [torch.cat(ids)] if self._is_first else []
        numbers = torch.arange(len(batches)) if self._is_last else None
        self._schedule.step(*inputs, target=numbers, return_outputs=False)
        return self._sums

    def evaluate(self, batch: Tensors) -> Tensors:
        """The objective's outputs, on the last stage."""
        values = batch["input_ids"]
        if not self._is_first:
            values = self._states_for(values)
            distributed.recv(values, group=self._group, group_src=self._index - 1)
        states = self(values)
        if not self._is_last:
            distributed.send(states, group=self._group, group_dst=self._index + 1)
            return {}
        with self._autocast():
            return self._objective.head(states, batch)

    def _loss(self, states: Tensor, number: Tensor) -> Tensor:
        batch = self._batches[int(number)]
        with self._autocast():
            outputs = self._objective.head(states[: len(batch["input_ids"])], batch)
        self._sums.append(only_sums(outputs))
        return self._weigh(int(number), outputs["loss"])

    def _states_for(self, ids: Tensor) -> Tensor:
        # The residual stream is fp32 at any precision.
        return torch.empty(*ids.shape, self._width, device=ids.device)

    def _make_schedule(self, ids: Tensor, count: int) -> Any:
        states = self._states_for(ids).requires_grad_()
        stage = PipelineStage(
            self, self._index, self._count, ids.device, ids if self._is_first else states, states,
            group=self._group,
        )  # fmt: skip
        return Schedule1F1B(stage, count, self._loss, scale_grads=False)
