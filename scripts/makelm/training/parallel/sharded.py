"""The base of engines that shard the weights or the optimizer's state across processes.

They save in the form that one process does, so any engine continues from any other.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from makelm.config.training import Training
from makelm.store.context import StepContext
from makelm.store.time_limits import Restart
from makelm.training.engine import frozen_names
from makelm.training.objective import Tensors
from makelm.training.optimizers import parameter_groups
from makelm.training.parallel.replicas import Replicas

Moments = dict[str, Any]
"""The optimizer's state for one weight, such as Adam's `step`, `exp_avg` and `exp_avg_sq`."""


class Sharded(Replicas, ABC):
    is_sharded = True

    def _prepare(self, context: StepContext, training: Training) -> None:
        self._frozen = frozen_names(self.objective)
        self._groups = parameter_groups(self.objective, training.weight_decay)
        """As one process would have them. Its optimizer numbers the weights in this order."""
        self._numbered = [weight for group in self._groups for weight in group["params"]]
        self._shard(context, training)

    @abstractmethod
    def _shard(self, context: StepContext, training: Training) -> None:
        """Keep this process's shard, on its device, and make the optimizer."""

    # Every process calls each of these four, for the same weights in the same order. Whole values
    # are in host memory.

    @abstractmethod
    def _whole_weight(self, weight: nn.Parameter) -> Tensor: ...

    @abstractmethod
    def _set_weight(self, weight: nn.Parameter, whole: Tensor) -> None: ...

    @abstractmethod
    def _whole_moments(self, weight: nn.Parameter) -> Moments: ...

    @abstractmethod
    def _set_moments(self, moments: dict[nn.Parameter, Moments]) -> None: ...

    def _score_fewer(self, rows: int) -> None:
        """Here scoring has collectives too."""
        self._micro_batch.halve(rows)
        raise Restart

    def weights(self) -> Tensors:
        return self._collect(self.objective.model, (), keep=True)

    def state(self) -> dict[str, Any]:
        weights = self._collect(self.objective, self._frozen, keep=self.is_rank_zero)
        moments = {}
        for number, weight in enumerate(self._numbered):
            if (found := self._whole_moments(weight)) and self.is_rank_zero:
                moments[number] = found
        numbers, settings = iter(range(len(self._numbered))), self._optimizer.param_groups[0]
        groups = [
            self._optimizer.defaults
            | group
            | {"lr": settings["lr"], "params": [next(numbers) for _ in group["params"]]}
            for group in self._groups
        ]
        optimizer = {"state": moments, "param_groups": groups}
        return {"weights": weights, "optimizer": optimizer, "scaler": self._scaler.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        named, weights = self.objective.state_dict(keep_vars=True), state["weights"]
        for own, whole in {named[name]: weights[name] for name in sorted(weights)}.items():
            if isinstance(own, nn.Parameter):
                self._set_weight(own, whole)
            else:
                own.copy_(whole)
        saved = sorted(state["optimizer"]["state"].items())
        self._set_moments({self._numbered[number]: moments for number, moments in saved})
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _collect(self, module: nn.Module, left_out: Collection[str], *, keep: bool) -> Tensors:
        named = module.state_dict(keep_vars=True)
        named = {name: value for name, value in named.items() if name not in left_out}
        # Tied weights stay one tensor, which is how they are known when the model is saved.
        whole = {}
        for value in dict.fromkeys(named.values()):
            is_weight = isinstance(value, nn.Parameter)
            found = self._whole_weight(value) if is_weight else value.to("cpu", copy=True)
            if keep:
                whole[value] = found
        return {name: whole[value] for name, value in named.items()} if keep else {}
