"""A second device type that works without a GPU, and a backend that carries nothing else, as NCCL does.

The device is torch's `privateuseone`, with its memory on the CPU. The backend is a double for NCCL: it moves the bytes
over a gloo group that torch's registry knows nothing of, and refuses CPU tensors and the dtypes that NCCL refuses.
"""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from paceline._internal.runtime import devices, process

DEVICE = torch.device("privateuseone", 0)
needs_second_device = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="needs torch 2.10"
)
_NCCL_DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


class DeviceTensor(torch.Tensor):
    __slots__ = ("memory",)
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory):
        layout = {"strides": memory.stride(), "storage_offset": memory.storage_offset(), "dtype": memory.dtype}
        return cls._make_wrapper_subclass(cls, memory.shape, device=DEVICE, **layout)

    def __init__(self, memory):
        self.memory = memory

    def __repr__(self):
        return f"DeviceTensor({self.memory})"

    def data_ptr(self):
        return self.memory.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs):
        mixed = [each for each in args if type(each) is torch.Tensor and each.ndim]
        assert not mixed or operator is torch.ops.aten.copy_.default, f"{operator} got tensors on two devices"
        target, kwargs = kwargs.get("device") or DEVICE, kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        inner_args, inner_kwargs = tree_map_only(cls, lambda each: each.memory, (args, kwargs))
        result = operator(*inner_args, **inner_kwargs)
        if operator._schema.is_mutable:
            return args[0]
        return result if target.type == "cpu" else tree_map_only(torch.Tensor, cls, result)


class DeviceOnlyGroup(dist.ProcessGroup):
    """`calls` lists the collectives that it has carried."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self.calls = dist.ProcessGroupGloo(store, rank, size, timedelta(minutes=10)), []

    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def getBackendName(self):
        return "deviceonly"

    def allreduce(self, tensors, options):
        return self._carry("allreduce", tensors, lambda copies: self._gloo.allreduce(copies, options))

    def broadcast(self, tensors, options):
        return self._carry("broadcast", tensors, lambda copies: self._gloo.broadcast(copies, options))

    def allgather(self, outputs, inputs, options):
        return self._carry(
            "allgather", inputs + outputs[0], lambda copies: self._gloo.allgather([copies[1:]], copies[:1])
        )

    def shutdown(self):
        self._gloo.barrier().wait()  # Destroying an NCCL group is a collective.

    def abort(self):
        pass

    def _carry(self, name, tensors, collective):
        assert all(each.device == DEVICE and each.dtype in _NCCL_DTYPES for each in tensors), tensors
        self.calls.append(name)
        copies = [each.cpu() for each in tensors]
        (work := collective(copies)).wait()
        for each, copy in zip(tensors, copies, strict=True):
            each.copy_(copy)
        return work


def use_device_only_backend():
    """Call it before the first Accelerator."""
    backend_registration._setup_privateuseone_for_python_backend()
    for name, make in (("empty.memory_format", torch.empty), ("empty_strided", torch.empty_strided)):
        torch.library.impl(f"aten::{name}", "privateuseone")(
            lambda *layout, make=make, dtype=None, **_: DeviceTensor(make(*layout, dtype=dtype))
        )
    dist.Backend.register_backend("deviceonly", DeviceOnlyGroup, devices=[DEVICE.type])
    os.environ.pop("PACELINE_SEPARATE_HOST_GROUP", None)
    process.select_device = lambda *_: DEVICE
    devices.accelerator_type = lambda: None  # It has no streams.
