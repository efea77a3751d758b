"""Turns a wait of the host for the device into an error, also on the CPU, where nothing really waits."""

import contextlib
import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}  # On the CPU these reach no kernel.


@contextlib.contextmanager
def no_waiting_for(device, model, *tensors):
    """On the CPU, the model's weights, `tensors` and all that is computed from them count as on the device."""
    if device.type == "cpu":
        storages = weakref.WeakSet(_storages([*model.parameters(), *tensors]))
        with _FollowValues(storages), _RefuseReads(storages):
            yield
        return
    module = torch.get_device_module(device)
    module.set_sync_debug_mode("error")
    try:
        yield
    finally:
        module.set_sync_debug_mode("default")


def _storages(values):
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return [(each._local_tensor if isinstance(each, DTensor) else each).untyped_storage() for each in tensors]


class _FollowValues(TorchDispatchMode):
    def __init__(self, storages):
        super().__init__()
        self.storages = storages

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A subclass comes back here with its local tensors.
        result = function(*args, **kwargs or {})
        # A copy that does not block is the way to bring a value to the host without a wait.
        is_download = function is torch.ops.aten._to_copy.default and (kwargs or {}).get("non_blocking")
        if not is_download and any(each in self.storages for each in _storages([args, kwargs])):
            if _NEED_VALUES & set(function.tags) and function is not torch.ops.aten.index.Tensor:
                raise RuntimeError(f"called a synchronizing operation: {function}")
            given = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | (kwargs or {})
            written = [given.get(each.name) for each in function._schema.arguments if each.is_write]
            self.storages.update(_storages([result, written]))
        return result


class _RefuseReads(TorchFunctionMode):
    def __init__(self, storages):
        super().__init__()
        self.storages = storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _READS and _storages(args[0])[0] in self.storages:
            raise RuntimeError(f"called a synchronizing operation: {function.__name__}")
        return function(*args, **kwargs or {})
