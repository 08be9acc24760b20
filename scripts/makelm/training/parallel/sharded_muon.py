"""ZeRO stage 1 for Muon. DeepSpeed cuts across matrices, so here each rank owns whole ones."""

from typing import Any, cast

from torch import Tensor, distributed

from makelm.config.training import Training
from makelm.store.context import StepContext
from makelm.training.muon import Muon
from makelm.training.parallel.replicas import Ddp


class ShardedMuon(Ddp):
    is_sharded = True

    def _prepare(self, context: StepContext, training: Training) -> None:
        super()._prepare(context, training)
        loads, self._owners = [0] * self.num_ranks, dict[Tensor, int]()
        for weight in sorted(self._trained, key=Tensor.numel, reverse=True):
            self._owners[weight] = owner = loads.index(min(loads))
            loads[owner] += weight.numel()
        self._others = {weight for weight, owner in self._owners.items() if owner != self.rank}
        cast(Muon, self._optimizer).left_to_others = self._others

    def _step(self, learning_rate: float) -> None:
        super()._step(learning_rate)
        sent = [
            distributed.broadcast(w.data, owner, async_op=True) for w, owner in self._owners.items()
        ]
        for work in filter(None, sent):
            work.wait()

    def state(self) -> dict[str, Any]:
        state = super().state()
        own = {
            number: {name: value.cpu() for name, value in moments.items()}
            for number, moments in state["optimizer"]["state"].items()
        }
        parts: list[Any] | None = [None] * self.num_ranks if self.is_rank_zero else None
        distributed.gather_object(own, parts, 0, self._host_group)
        state["optimizer"]["state"] = {n: one for part in parts or () for n, one in part.items()}
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        numbered = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        saved = state["optimizer"]["state"].items()
        own = {number: moments for number, moments in saved if numbered[number] not in self._others}
        super().load_state(state | {"optimizer": state["optimizer"] | {"state": own}})
