"""What kind of XLA node this is. Nothing here starts the runtime, which would claim the chips."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import NamedTuple

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.packages import is_installed, require


class Slice(NamedTuple):
    """A TPU VM, or a pod of them."""

    chips_per_host: int
    devices_per_chip: int
    hosts: list[str]
    own_host: int


def load(module: str = "torch_xla") -> ModuleType:
    return require(module, "Training on a TPU", "'torch-xla[tpu]==2.9.*' 'torch==2.9.*'")


def has_tpu() -> bool:
    if os.environ.get("USE_TORCH_XLA", "1").lower() in ("0", "false", "no") or not is_installed("torch_xla"):
        return False
    if chosen := os.environ.get("PJRT_DEVICE"):
        return chosen == "TPU"
    has_driver = is_installed("libtpu") or "TPU_LIBRARY_PATH" in os.environ
    return has_driver and bool(load("torch_xla._internal.tpu").num_available_chips())


def runtime_kind(reason: object) -> str:
    """`TPU` or `CPU`. Left to itself, torch-xla would fall back on the CPU."""
    kind = os.environ.get("PJRT_DEVICE") or ("TPU" if has_tpu() else None)
    load()
    if kind is None:
        raise SettingError(f"{reason} needs a TPU, and this node has none. Set PJRT_DEVICE=CPU to try XLA on the CPU.")
    if kind not in ("TPU", "CPU"):
        raise UnsupportedError(f"PJRT_DEVICE is {kind}, but Paceline drives only XLA's TPU and CPU runtimes.")
    return kind


def survey() -> Slice:
    tpu = load("torch_xla._internal.tpu")
    hosts = tpu.get_worker_ips()
    own_host = tpu.worker_id() if len(hosts) > 1 else 0
    return Slice(tpu.num_available_chips(), tpu.num_logical_cores_per_chip(), hosts, own_host)


def is_running() -> bool:
    """Whether this process has started the runtime."""
    return "torch_xla" in sys.modules and bool(load()._XLAC._xla_runtime_is_initialized())


def claim_chip(local_rank: int, local_size: int, is_alone: bool) -> None:
    """Start the runtime on this process's own chip, as `torch_xla.launch` does."""
    pjrt = load("torch_xla._internal.pjrt")
    if is_alone:
        pjrt.initialize_singleprocess()
    else:
        pjrt.initialize_multiprocess(local_rank, local_size)
