"""A process group that, like NCCL's, takes only contiguous CUDA tensors. gloo moves the bytes."""

import torch
from torch import distributed
from torch._C._distributed_c10d import _create_work_from_future

from simcuda import kernels


def install():
    distributed.Backend.register_backend("simnccl", _Group, devices=["cuda"])
    start = distributed.init_process_group

    def init_process_group(backend=None, **options):
        start("simnccl" if backend == "nccl" else backend, **options)

    distributed.init_process_group = init_process_group
    distributed.Logger.set_runtime_stats_and_log = lambda _: None  # It needs a CUDA timer.


class _Group(distributed.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = distributed.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "nccl"

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    @property
    def _device_types(self):
        return [torch.device("cuda")]

    def _call(self, name, *arguments):
        getattr(self._gloo, name)(*map(_on_host, arguments)).wait()
        return _done(arguments[0])

    def allreduce(self, tensors, opts=None):
        opts = opts or distributed.AllreduceOptions()
        if opts.reduceOp != distributed.ReduceOp.AVG:
            return self._call("allreduce", tensors, opts)
        self._call("allreduce", tensors)  # gloo has no mean.
        return _done([tensor.div_(self.size()) for tensor in tensors])

    def broadcast(self, tensors, opts):
        return self._call("broadcast", tensors, opts)

    def reduce(self, tensors, opts):
        return self._call("reduce", tensors, opts)

    def allgather(self, outputs, inputs, opts=None):
        return self._call("allgather", outputs, inputs)

    def all_gather_single(self, output, own, opts=None):
        _on_host([output, own])
        parts = list(output.view(self.size(), -1).unbind())
        return self._call("allgather", [parts], [own.flatten().clone()])

    def reduce_scatter_single(self, output, whole, opts=None):
        _on_host([output, whole])
        total = whole.clone()
        self._call("allreduce", [total])
        return _done([output.copy_(total.view(self.size(), -1)[self.rank()].view_as(output))])

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def barrier(self, opts=None):
        self._gloo.barrier().wait()
        return _done([])

    def send(self, tensors, rank, tag):
        return self._gloo.send(_on_host(tensors), rank, tag)

    def recv(self, tensors, rank, tag):
        return self._gloo.recv(_on_host(tensors), rank, tag)


def _on_host(value):
    if isinstance(value, list | tuple):
        return [_on_host(one) for one in value]
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cuda:
        raise RuntimeError("No backend type associated with device type cpu")
    if not value.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    with kernels.below_autograd():
        return kernels.to_host(value)


def _done(value):
    future = torch.futures.Future()
    future.set_result(value)
    return _create_work_from_future(future)
