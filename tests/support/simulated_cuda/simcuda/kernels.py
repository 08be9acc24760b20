"""A CUDA kernel for each of torch's operators: the CPU's, under CUDA's rules."""

import sys
from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor

from simcuda import memory

WAITS = Counter()
"""The places where a real host would have waited for the device."""
LAUNCHES = Counter()

_aten, _sim = torch.ops.aten, torch.ops.sim
to_host, _to_device, _follow = (
    op.default._op for op in (_sim.to_host, _sim.to_device, _sim.follow)
)
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
_library = torch.library.Library("aten", "IMPL")

_CPU = torch.device("cpu")
_NOT_KERNELS = {
    "detach", "alias", "_fused_sdp_choice", "is_pinned", "record_stream", "_fused_rms_norm",
}  # fmt: skip
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
# Their result, or its shape, depends on values.
_READ_BACK = {
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "_unique2",
    "unique_consecutive", "bincount",
}  # fmt: skip


def install():
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space == "aten" and name not in _NOT_KERNELS and _needs_kernel(full_name):
            with suppress(AttributeError):
                operator = getattr(getattr(_aten, name), overload or "default")
                _library.impl(operator, _Kernel(name, operator), "CUDA")
    _library.impl("record_stream", lambda *_: None, "CUDA")


def _needs_kernel(name):
    def has(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    return not has("CUDA") and (has("CPU") or not has("CompositeImplicitAutograd"))


class _Kernel:
    def __init__(self, name, operator):
        self.name, self.operator = name, operator
        aliases = (argument.alias_info for argument in operator._schema.arguments)
        self.writes = any(alias and alias.is_write for alias in aliases)

    def __call__(self, *args, **kwargs):
        if self.name == "set_" and len(args) > 1 and not isinstance(args[1], Tensor):
            return _set_storage(*args)
        twins, hosts = [], []

        def down(value):
            if isinstance(value, Tensor):
                if value.is_cuda:
                    twins.append((value, to_host(value)))
                    return twins[-1][1]
                hosts.append(value)
            return _CPU if isinstance(value, torch.device) and value.type == "cuda" else value

        def up(value):
            if not isinstance(value, Tensor) or any(value is host for host in hosts):
                return value
            for tensor, twin in twins if self.writes else ():
                if twin is value:
                    return tensor
            return _to_device(value, inputs)

        with below_autograd(), torch._C._DisableAutocast():
            plain, named = _map(down, args), {key: _map(down, one) for key, one in kwargs.items()}
            inputs = [tensor for tensor, _ in twins]
            self._refuse_mixed_devices(args, inputs, hosts)
            if self._waits(args, kwargs, hosts):
                WAITS[f"{self.name} at {_caller()}"] += 1
            LAUNCHES[self.name] += 1
            result = self._compute(plain, named)
            for tensor, twin in twins if self.writes else ():
                _follow(tensor, twin, inputs)
            if kwargs.get("device") is not None and kwargs["device"].type != "cuda":
                return result
            before = memory.allocated()
            result = _map(up, result)
        if memory.allocated() > before:
            memory.check()
        return result

    def _refuse_mixed_devices(self, args, on_device, hosts):
        name = self.name
        if name in _TAKE_HOST_INDICES:
            if not args[0].is_cuda:
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the indexed tensor"
                )
            return
        if name in ("copy_", "_to_copy") or name.endswith("_like") or name.startswith("new_"):
            return
        writes_to_host = self.writes and isinstance(args[0], Tensor) and not args[0].is_cuda
        # Single numbers may lie on the host, and `cat` skips empty vectors.
        arrays = [one for one in hosts if one.ndim and not (name == "cat" and one.shape == (0,))]
        if on_device and (writes_to_host or arrays):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found cuda:0 and cpu, in "
                f"{self.operator}"
            )

    def _waits(self, args, kwargs, hosts):
        if self.name == "copy_":
            return bool(hosts) and not (len(args) > 2 and args[2])
        if self.name == "_to_copy":
            return kwargs.get("device") == _CPU and not kwargs.get("non_blocking")
        if self.name in _TAKE_HOST_INDICES:
            indices = (index for index in args[1] if index is not None)
            return any(index.dtype == torch.bool or not index.is_cuda for index in indices)
        if self.name == "repeat_interleave":
            return kwargs.get("output_size") is None
        return self.name in _READ_BACK

    def _compute(self, args, kwargs):
        name, operator = self.name, self.operator
        # Only CUDA's softmax can take 16 bits and give 32.
        if name in ("_softmax", "_log_softmax") and args[2]:
            return operator(args[0].float(), args[1], False, **kwargs)
        if name.endswith("softmax_backward_data") and args[3] != args[0].dtype:
            return operator(*args[:3], args[0].dtype).to(args[3])
        if name == "native_layer_norm" and args[2] is not None and args[0].dtype != args[2].dtype:
            raise RuntimeError("CUDA's layer norm takes no mixed types")
        return operator(*args, **kwargs)


def _set_storage(tensor, storage, offset=0, size=None, stride=None):
    storage = getattr(storage, "_untyped_storage", storage)
    _sim.set_storage(tensor, storage)
    if size is None:
        size = [storage.nbytes() // tensor.element_size()]
    stride = stride or torch.empty(size, device="meta").stride()
    return _aten.as_strided_(tensor, size, stride, offset)


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map(function, one) for one in value)
    return function(value)


def _caller():
    """The innermost line of makelm, and the library's line that it led to."""
    frame, library = sys._getframe(), ""
    while frame:
        path = frame.f_code.co_filename
        if "/scripts/makelm/" in path:
            return f"{path.split('/scripts/makelm/')[-1]}:{frame.f_lineno}{library}"
        if not library and "site-packages" in path and "/torch/nn/" not in path:
            library = f", in {path.split('site-packages/')[-1]}:{frame.f_lineno}"
        frame = frame.f_back
    return library
