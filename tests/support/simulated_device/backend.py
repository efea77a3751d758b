"""The Python half of the simulated device. torch loads it through an entry point, as it does any vendor's backend."""

import contextlib
import ctypes
import os
import types

import torch
import torch.distributed as dist

from tests.support.simulated_device import BACKEND, LIBRARY, NAME

DEVICE_BYTES = 2**32
_kernels = torch.library.Library("aten", "IMPL")


def load():
    path = os.environ[LIBRARY]
    torch.ops.load_library(path)
    torch.utils.rename_privateuse1_backend(NAME)
    module = _device_module(ctypes.CDLL(path))
    torch._register_device_module(NAME, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    for name in ("empty_cache", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.accelerator.get_memory_info = module.mem_get_info
    # As on a GPU, `Module.to` keeps each parameter's identity.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _kernels.impl("_has_compatible_shallow_copy_type", _are_dense, key)
    # Like NCCL, it takes no CPU tensors.
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[NAME])
    dist.Backend.default_device_backend_map[NAME] = BACKEND


def take_the_gpu_paths():
    """Paceline keeps side streams, timed events and fused steps to the types of device that it knows."""
    from paceline._internal.loop.metrics import clocks
    from paceline._internal.optim import fused
    from paceline._internal.runtime import transfers

    clocks._DEVICES_WITH_EVENTS += (NAME,)
    transfers._DEVICES_WITH_STREAMS += (NAME,)
    for dtypes in fused._KERNELS.values():
        dtypes[NAME] = dtypes["cpu"]


def _are_dense(*tensors):
    return all(each.layout is torch.strided and not each.is_meta for each in tensors)


def _device_module(library):
    def number(name):
        function = getattr(library, name)
        function.restype = ctypes.c_int64
        return lambda *_: function()

    def generator():
        return torch.ops.simulated_device.generator()

    allocated, capacity = number("memory_allocated"), number("memory_capacity")
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        get_device_name=lambda device=None: "simulated device",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=lambda device=None, priority=0: torch.Stream(NAME),
        Event=lambda **options: torch.Event(NAME),
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=lambda device=None: torch.accelerator.current_stream(),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        set_sync_debug_mode=lambda mode: library.refuse_waits(ctypes.c_int64(mode == "error")),
        manual_seed=lambda seed: generator().manual_seed(seed),
        manual_seed_all=lambda seed: generator().manual_seed(seed),
        get_rng_state=lambda device=None: generator().get_state(),
        set_rng_state=lambda state, device=None: generator().set_state(state),
        empty_cache=lambda: None,
        memory_allocated=allocated,
        memory_reserved=allocated,
        max_memory_allocated=number("max_memory_allocated"),
        reset_peak_memory_stats=number("reset_peak_memory_stats"),
        mem_get_info=lambda device=None: (capacity() - allocated(), capacity()),
        set_per_process_memory_fraction=lambda part: library.set_memory_capacity(
            ctypes.c_int64(int(part * DEVICE_BYTES))
        ),
    )
    return module
