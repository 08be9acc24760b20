"""The engine for tensor and pipeline parallelism, each alone or both, with data parallelism."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from makelm.config.training import Training
from makelm.models.fast_paths import has_own_code
from makelm.planning.parallelism import check_model
from makelm.store.context import StepContext
from makelm.training.objective import Batch, Tensors
from makelm.training.optimizers import make_optimizer
from makelm.training.parallel.replicas import only_sums
from makelm.training.parallel.sharded import Moments, Sharded
from makelm.training.parallel.tensor import shard_layers

# With this many micro-batches for each stage, stages stand idle for under a fifth of the time.
_PASSES_PER_STAGE = 4


@functools.cache
def _mesh(device_type: str, shape: tuple[int, int, int]) -> DeviceMesh:
    """Neighbouring ranks share layers, since they talk the most."""
    return init_device_mesh(device_type, shape, mesh_dim_names=("dp", "pp", "tp"))


@functools.cache
def _embedding_group(mesh: DeviceMesh) -> Any:
    """The first and the last stage of this process's pipeline."""
    pairs = mesh.mesh[:, [0, -1]].transpose(1, 2).flatten(0, 1).tolist()
    return distributed.new_subgroups_by_enumeration(pairs)[0]  # type: ignore[no-untyped-call]


class ModelParallel(Sharded):
    def _shard(self, context: StepContext, training: Training) -> None:
        resources, model = context.resources, self.objective.model
        check_model(model.config.to_dict(), resources, has_own_code(model))
        slices, self._num_stages = resources.tensor_parallel_size, resources.pipeline_parallel_size
        self._mesh = _mesh(self.device.type, (self._num_replicas, self._num_stages, slices))
        self._stage_index, self._tp_rank = divmod(self._rank_in_replica, slices)
        self.rng_rank = self.rank // slices
        self._shardings = shard_layers(model, self._mesh["tp"]) if slices > 1 else {}
        self._holders = {weight: [0] for weight in self.objective.parameters()}
        self._stage: Any = None
        if self._num_stages > 1:
            self._keep_own_stage(training.batch_size)
        self.objective.to(self.device)
        self._trained = [weight for weight in self._trained if self._holds(weight)]
        self._optimizer = make_optimizer(self.objective, training)

    def _keep_own_stage(self, batch_size: int) -> None:
        from makelm.training.causal_lm import CausalLm
        from makelm.training.parallel.pipeline import Stage

        assert isinstance(self.objective, CausalLm) and self.objective.head_loss
        self._stage = Stage(self.objective, self._mesh["pp"], self.autocast)
        self._holders, self._embedding_group = self._stage.holders(), _embedding_group(self._mesh)
        for weight in self._holders:
            if not self._holds(weight):
                weight.requires_grad_(False).data = torch.empty(0)
        share = math.ceil(batch_size / self._num_replicas)
        usual = max(1, share // (_PASSES_PER_STAGE * self._num_stages))
        self._micro_batch.rows = min(self._micro_batch.rows or usual, share)

    def _holds(self, weight: nn.Parameter) -> bool:
        return self._stage_index in self._holders[weight]

    def _num_passes(self, num_samples: int) -> int:
        return max(self._num_stages, super()._num_passes(num_samples))

    def _passes(self, batches: list[Batch], weights: list[float]) -> list[Tensors]:
        def weigh(number: int, loss: Tensor) -> Tensor:
            return self._scaler.scale(loss * weights[number])

        sums: list[Tensors] = []
        if self._stage:
            on_device = [self._on_device(batch) for batch in batches]
            sums = self._stage.train_on(on_device, self._micro_batch.rows, weigh)
        else:
            for number, batch in enumerate(batches):
                outputs = self._forward(batch)
                weigh(number, outputs["loss"]).backward()  # type: ignore[no-untyped-call]
                sums.append(only_sums(outputs))
        self._all_reduce_gradients()
        return sums

    def _forward(self, batch: Batch) -> Tensors:
        if not self._stage:
            return super()._forward(batch)
        outputs: Tensors = self._stage.evaluate(self._on_device(batch))
        return outputs

    def _all_reduce_gradients(self) -> None:
        used = [weight for weight in self._trained if weight.grad is not None]
        for weight in used:
            if len(self._holders[weight]) > 1:
                distributed.all_reduce(weight.grad, group=self._embedding_group)
        if self._num_replicas > 1:
            group = self._mesh.get_group("dp")
            started = [distributed.all_reduce(w.grad, group=group, async_op=True) for w in used]
            for work in started:
                work.wait()

    def _clip_gradients(self) -> None:
        if self._clip or self._scaler.is_enabled():
            norm = self._gradient_norm() / self._scaler.scale(torch.ones((), device=self.device))
            factor = (self._clip / (norm + 1e-6)).clamp(max=1) if self._clip else 1
            gradients = [weight.grad for weight in self._trained if weight.grad is not None]
            # After an overflow anywhere this is NaN everywhere, so that all skip the step.
            torch._foreach_mul_(gradients, factor + 0 * norm)

    def _gradient_norm(self) -> Tensor:
        """Over the whole model, with each element counted once."""
        counted = [
            weight.grad
            for weight in self._trained
            if weight.grad is not None
            and self._holders[weight][0] == self._stage_index
            and (weight in self._shardings or self._tp_rank == 0)
        ]
        square = nn.utils.get_total_norm(counted).to(self.device).square()
        for name in ("tp", "pp"):
            if self._mesh[name].size() > 1:
                distributed.all_reduce(square, group=self._mesh.get_group(name))
        return square.sqrt()

    def _whole_weight(self, weight: nn.Parameter) -> Tensor:
        whole: Tensor = self._from_holder(weight, {"": weight.detach()})[""]
        return whole

    def _whole_moments(self, weight: nn.Parameter) -> Moments:
        return (
            {}
            if self._replica
            else self._from_holder(weight, self._optimizer.state.get(weight, {}))
        )

    def _from_holder(self, weight: nn.Parameter, own: dict[str, Any]) -> dict[str, Any]:
        """The weight's values, joined by the stage that holds it and sent to the other stages."""
        holder, whole = self._holders[weight][0], {}
        for name, value in sorted(own.items()) if holder == self._stage_index else ():
            if self._is_split(weight, value):
                value = self._shardings[weight].whole(value)
            whole[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        found = [whole]
        if self._stage:
            group = self._mesh.get_group("pp")
            distributed.broadcast_object_list(found, group=group, group_src=holder)
        return found[0]

    def _set_weight(self, weight: nn.Parameter, whole: Tensor) -> None:
        if self._holds(weight):
            weight.data.copy_(self._own(weight, whole))

    def _set_moments(self, moments: dict[nn.Parameter, Moments]) -> None:
        own = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        state = {
            number: {name: self._own(weight, value) for name, value in moments[weight].items()}
            for number, weight in enumerate(own)
            if weight in moments
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _own(self, weight: nn.Parameter, whole: Any) -> Any:
        if self._is_split(weight, whole):
            return self._shardings[weight].own(whole)
        return whole.clone() if isinstance(whole, Tensor) else whole

    def _is_split(self, weight: nn.Parameter, value: Any) -> bool:
        return weight in self._shardings and isinstance(value, Tensor) and value.ndim > 0
