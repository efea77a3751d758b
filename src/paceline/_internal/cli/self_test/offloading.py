"""Checks of what passes from the host to a device."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.bigmodel.dispatch import load_checkpoint_and_dispatch
from paceline._internal.cli.self_test.support import bytes_per_second, expect, expect_close, node_folder

_WIDTH, _LAYERS = 512, 6
_MEBIBYTES = 256


def check_offloading(accelerator: Accelerator) -> None:
    device = accelerator.device
    torch.manual_seed(0)
    plain, inputs = _layers("cpu"), torch.randn(3, 64, _WIDTH).to(device)
    places: list[torch.device | str] = [device, "cpu", "disk"]
    device_map = {str(index): places[index % len(places)] for index in range(_LAYERS)}
    with node_folder(accelerator) as folder, torch.no_grad():
        file = str(folder / f"{accelerator.process_index}.safetensors")
        save_file(plain.state_dict(), file)
        model = load_checkpoint_and_dispatch(_layers("meta"), file, device_map)
        found = torch.stack([model(batch) for batch in inputs])  # Prefetching starts with the second call.
        expected = torch.stack([plain.to(device)(batch) for batch in inputs])
    expect("the device of an offloaded weight", list(model.parameters())[-1].device.type, "meta")
    expect_close("the output", found.cpu(), expected.cpu(), 0.01)


def _layers(device: str) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, bias=False, device=device) for _ in range(_LAYERS)))


def measure_host_to_device(accelerator: Accelerator) -> tuple[str, dict[str, Any]]:
    pageable = torch.arange(_MEBIBYTES * 2**18, dtype=torch.int32)
    target, speeds, wrong = torch.empty_like(pageable, device=accelerator.device), {}, 0
    for kind, source in ("pinned", pageable.pin_memory()), ("pageable", pageable):
        target.zero_()
        speeds[kind] = bytes_per_second(accelerator, source.nbytes, partial(target.copy_, source, non_blocking=True))
        wrong += int((target.cpu() != pageable).sum())
    expect("the number of values that changed on the way", wrong, 0)
    return (
        ", ".join(f"{speed / 1e9:.3g} GB/s from {kind} memory" for kind, speed in speeds.items()),
        {"bytes": pageable.nbytes} | {f"{kind}_bytes_per_second": speed for kind, speed in speeds.items()},
    )
