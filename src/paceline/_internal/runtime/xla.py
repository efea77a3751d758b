"""The XLA device. This module also stands in for `torch.get_device_module`, which has no generator for it."""

from __future__ import annotations

import os
from typing import Any

import torch

from paceline._internal.core.errors import UnsupportedError, UsageError
from paceline._internal.core.nested import recursively_apply, tensors_in
from paceline._internal.core.settings.platforms import TPU
from paceline._internal.runtime.environments import tpu
from paceline._internal.runtime.environments.detect import RankInfo
from paceline._internal.runtime.environments.tpu import load

_device: torch.device | None = None


def is_wanted() -> bool:
    wanted = TPU.resolve()
    return wanted.value if wanted.is_given else tpu.has_tpu()


def connect(rank_info: RankInfo) -> torch.device:
    """Start the runtime, with one device for this process."""
    global _device
    if _device is not None:
        return _device
    is_tpu = tpu.runtime_kind(TPU.resolve()) == "TPU"
    runtime = load("torch_xla.runtime")
    if runtime.is_spmd():
        raise UnsupportedError("XLA's SPMD mode is not supported. Remove use_spmd(), and launch a process per chip.")
    if is_tpu and not tpu.is_running():
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", rank_info.size))
        tpu.claim_chip(rank_info.local_rank, local_size, is_alone=rank_info.size == 1)
    if runtime.world_size() != (rank_info.size if is_tpu else 1):
        raise UsageError(
            f"XLA has connected {runtime.world_size()} devices, but the job has {rank_info.size} ranks. Start it with "
            "`paceline launch --tpu` or notebook_launcher in place of torch_xla.launch or xmp.spawn, and make the "
            "Accelerator before anything else uses the device."
        )
    device: torch.device = load().device()
    _device = device
    manual_seed(torch.initial_seed())
    return device


def sync() -> None:
    """End the graph that is being recorded, and start running it."""
    state = get_rng_state()
    load().sync()
    set_rng_state(state)  # XLA reseeds at each boundary, so saving a checkpoint would change later draws.


def count_compilations() -> int:
    compile_times = load("torch_xla.debug.metrics").metric_data("CompileTime")
    return int(compile_times[0]) if compile_times else 0


def links_devices() -> bool:
    """Whether XLA can reduce between the processes. On the CPU runtime each is a world of its own."""
    return bool(load("torch_xla.runtime").world_size() > 1)


def average_over_devices(tensors: list[torch.Tensor]) -> None:
    """In place, as a part of the graph."""
    share = 1 / load("torch_xla.runtime").world_size()
    # Unless the layout is pinned, processes whose graphs differ, as with batches of different lengths, may lay a
    # gradient out differently, and the sum silently mixes its entries.
    load("torch_xla.core.xla_model").all_reduce("sum", tensors, scale=share, pin_layout=True)


def upload(batch: Any, device: torch.device) -> Any:
    """Start copying a batch's tensors now. `Tensor.to` waits until they are used."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.is_cpu and not tensor.requires_grad]
    uploaded = load("torch_xla.core.xla_model").send_cpu_data_to_device(tensors, device)
    copies = {id(tensor): copy for tensor, copy in zip(tensors, uploaded, strict=True)}
    return recursively_apply(lambda tensor: copies.get(id(tensor), tensor), batch)


def on_host(state: Any) -> Any:
    """`state` with its XLA tensors copied to the CPU, so that a file of it loads anywhere."""
    if _device is None:
        return state
    tensors = {id(tensor): tensor for tensor in tensors_in(state) if tensor.device.type == "xla"}
    if not tensors:
        return state
    sync()
    copies = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
    return recursively_apply(lambda tensor: copies.get(id(tensor), tensor), state)


def state_dict_on_host(model: torch.nn.Module) -> dict[str, Any]:
    """A model's state dict. XLA tensors have no address, so only the parameter objects show which are tied."""
    if _device is None:
        return model.state_dict()
    state: dict[str, Any] = on_host(model.state_dict(keep_vars=True))
    state.update({name: value.detach() for name, value in state.items() if isinstance(value, torch.Tensor)})
    return state


def manual_seed(seed: int) -> None:
    """Does nothing before `connect`, which takes over torch's seed."""
    if _device is not None:
        set_rng_state(seed % 2**64)


def get_rng_state(device: torch.device | None = None) -> int:
    return int(load("torch_xla.core.xla_model").get_rng_state())


def set_rng_state(state: int, device: torch.device | None = None) -> None:
    load("torch_xla.core.xla_model").set_rng_state(state)
