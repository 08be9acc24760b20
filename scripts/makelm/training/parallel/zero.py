"""DeepSpeed's ZeRO, around the study's own optimizer. Nothing of DeepSpeed is compiled."""

import gc
import os
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from makelm.config.deepspeed_settings import deepspeed_settings
from makelm.config.training import Training
from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.training.engine import DTYPES
from makelm.training.objective import Batch, Tensors
from makelm.training.optimizers import make_optimizer
from makelm.training.parallel.replicas import only_sums
from makelm.training.parallel.sharded import Moments, Sharded

# What each optimizer that works element by element keeps for a weight.
_MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd_momentum": ("momentum_buffer",), "sgd": ()}
_SCALER_FIELDS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


class Zero(Sharded):
    def _shard(self, context: StepContext, training: Training) -> None:
        self._deepspeed = _import_deepspeed(self.device)
        gc.collect()  # Frees an earlier trial's engine.
        starts = {weight: weight.detach().cpu() for weight in self.objective.parameters()}
        # DeepSpeed keeps an fp32 copy of trained weights only, and would round the others.
        self._originals = {w: start for w, start in starts.items() if not w.requires_grad}
        config = self._config(context, training)
        self._shards_weights = config["zero_optimization"]["stage"] == 3
        try:
            self._start_deepspeed(config, training)
        except (ValueError, AssertionError) as error:
            if path := context.resources.deepspeed_config:
                raise UserError(f"{path}: DeepSpeed refuses it. {error}") from error
            raise
        weakref.finalize(self, self._engine.destroy).atexit = False
        self._moments = _MOMENTS[training.optimizer.kind]
        self._start_moments(counts_steps=training.optimizer.kind == "adamw")
        # It has made those copies from the rounded weights.
        for weight in self._trained if self.precision != "fp32" else ():
            self._set_fp32_copy(weight, starts[weight])

    def _start_deepspeed(self, config: dict[str, Any], training: Training) -> None:
        if self._shards_weights:
            # One weight at a time: `initialize` would first put the whole model on the device.
            for weight in self.objective.parameters():
                weight.data = weight.data.to(DTYPES[self.precision])
            self._deepspeed.zero.Init(self.objective, config_dict_or_path=config)
            self.objective.to(self.device)
        self._optimizer = make_optimizer(self.objective, training)
        self._engine, self._zero, *_ = self._deepspeed.initialize(
            model=self.objective, optimizer=self._optimizer, config=config, dist_init_required=False
        )

    def _config(self, context: StepContext, training: Training) -> dict[str, Any]:
        config: dict[str, Any] = deepspeed_settings(context.resources) | {
            # Each update says where it ends, and comes with its loss already divided.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self._clip,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16"},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        # At stage 1 this would swap ZeRO's optimizer for another class.
        is_long_sum = self._num_passes(training.batch_size) > 1 and self.precision == "bf16"
        if is_long_sum and config["zero_optimization"]["stage"] > 1:
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        return config

    def _start_moments(self, *, counts_steps: bool) -> None:
        """As torch would at the first step. Until they exist, none can be read or restored."""
        zero = self._zero
        if self._shards_weights:
            partitions = zero.fp32_partitioned_groups_flat
        else:
            partitions = zero.single_partition_of_fp32_groups
        self._counters = []
        for partition in partitions:
            state = self._optimizer.state[partition]
            state.update({name: torch.zeros_like(partition) for name in self._moments})
            if counts_steps:
                state["step"] = torch.zeros((), dtype=torch.float32, device=partition.device)
                self._counters.append(state["step"])
        if not self._shards_weights:
            zero._lazy_init_hp_params_optimizer_state()

    def _passes(self, batches: list[Batch], weights: list[float]) -> list[Tensors]:
        sums = []
        for number, (batch, weight) in enumerate(zip(batches, weights, strict=True), 1):
            self._engine.set_gradient_accumulation_boundary(number == len(batches))
            outputs = self._forward(batch)
            # ZeRO takes the mean over the processes.
            self._engine.backward(outputs["loss"] * (weight * self.num_ranks))
            sums.append(only_sums(outputs))
        return sums

    def _forward(self, batch: Batch) -> Tensors:
        outputs: Tensors = self._engine(self._on_device(batch))
        return outputs

    def _step(self, learning_rate: float) -> None:
        self._set_rate(learning_rate)
        self._engine.step()

    def _step_unless_overflowed(self, learning_rate: float) -> Tensor:
        self._step(learning_rate)
        return torch.tensor(not self._engine.was_step_applied())

    def state(self) -> dict[str, Any]:
        state = super().state()
        if self.precision == "fp16":
            scaler = self._zero.loss_scaler
            state["scaler"]["scale"] = float(scaler.cur_scale)
            state["zero_scaler"] = {name: getattr(scaler, name) for name in _SCALER_FIELDS}
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        if self.precision == "fp16" and state["scaler"]:
            fields = state.get("zero_scaler", {}) | {"cur_scale": state["scaler"]["scale"]}
            vars(self._zero.loss_scaler).update(fields)

    def _whole_weight(self, weight: nn.Parameter) -> Tensor:
        if weight in self._originals:
            return self._originals[weight]
        return _on_host(self._deepspeed.utils.safe_get_full_fp32_param(weight))

    def _set_weight(self, weight: nn.Parameter, whole: Tensor) -> None:
        with self._deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.copy_(whole)
        self._set_fp32_copy(weight, whole)

    def _set_fp32_copy(self, weight: nn.Parameter, whole: Tensor) -> None:
        if self._shards_weights:
            self._deepspeed.utils.safe_set_local_fp32_param(
                weight, self._own_partition(weight, whole)
            )
        else:
            self._deepspeed.utils.safe_set_full_fp32_param(weight, whole)

    def _whole_moments(self, weight: nn.Parameter) -> Moments:
        get = self._deepspeed.utils.safe_get_full_optimizer_state
        moments = {name: _on_host(get(weight, name)) for name in self._moments}
        return moments | ({"step": _on_host(self._counters[0])} if self._counters else {})

    def _set_moments(self, moments: dict[nn.Parameter, Moments]) -> None:
        utils = self._deepspeed.utils
        for weight, saved in moments.items():
            for name in self._moments:
                if self._shards_weights:
                    own = self._own_partition(weight, saved[name])
                    utils.safe_set_local_optimizer_state(weight, own, name)
                else:
                    utils.safe_set_full_optimizer_state(weight, saved[name], name)
        for counter in self._counters:
            counter.fill_(max((float(saved["step"]) for saved in moments.values()), default=0))

    def _own_partition(self, weight: Any, whole: Tensor) -> Tensor:
        """Stage 3 splits each weight evenly, and its own setter forgets the partitions' padding."""
        size = weight.partition_numel()
        own = whole.flatten()[self.rank * size : (self.rank + 1) * size]
        return nn.functional.pad(own, (0, size - len(own)))


def _on_host(value: Tensor) -> Tensor:
    return value.detach().to("cpu", copy=True)


def _import_deepspeed(device: torch.device) -> Any:
    # Left to itself it takes a GPU wherever it sees one.
    os.environ["DS_ACCELERATOR"] = device.type
    try:
        import deepspeed
    except ImportError as error:
        hint = "Install it (Linux only), or set 'engine: ddp' in the profile's resources."
        raise UserError(f"ZeRO needs DeepSpeed: {error}. {hint}") from error
    # Or it would look for compilers, and spend a minute building its own all-reduce.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    return deepspeed
