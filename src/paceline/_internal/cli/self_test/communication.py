"""Checks of what passes between ranks. Each compares after its last collective, so that no rank leaves early."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.cli.self_test.support import bytes_per_second, expect
from paceline._internal.runtime.distributed import world


def check_tensor_collectives(accelerator: Accelerator) -> None:
    rank, size = accelerator.process_index, accelerator.num_processes
    own = torch.tensor([float(rank)], device=accelerator.device)
    gathered, total = accelerator.gather(own), accelerator.reduce(own, "sum")
    last, padded = world.broadcast(own.clone(), size - 1), accelerator.pad_across_processes(own.repeat(rank + 1))
    expect("the gathered tensor", gathered.tolist(), list(range(size)))
    expect("the sum", total.item(), sum(range(size)))
    expect("the broadcast value", last.item(), size - 1)
    expect("the padded length", len(padded), size)


def check_object_collectives(accelerator: Accelerator) -> None:
    gathered = world.gather_object([accelerator.process_index])
    expect("the broadcast list", world.broadcast_object_list([accelerator.process_index]), [0])
    expect("the gathered list", gathered, list(range(accelerator.num_processes)))


def check_loader(accelerator: Accelerator) -> None:
    samples: Any = range(5 * accelerator.num_processes + 1)
    loader = accelerator.prepare(DataLoader(samples, batch_size=2, shuffle=True))
    seen = [sample for batch in loader for sample in accelerator.gather_for_metrics(batch).tolist()]
    expect("the list of samples", sorted(seen), list(samples))


def measure_all_reduce(accelerator: Accelerator) -> tuple[str, dict[str, Any]]:
    ranks, mebibytes = accelerator.num_processes, 16 if accelerator.device.type == "cpu" else 256
    values = torch.ones(mebibytes * 2**18, device=accelerator.device)
    torch.distributed.all_reduce(values)
    wrong = int((values != ranks).sum())
    speed = bytes_per_second(accelerator, values.nbytes, lambda: torch.distributed.all_reduce(values))
    expect("the number of wrong sums", wrong, 0)
    # In a ring, each rank sends and receives this much. Unlike the plain speed, it can be compared with a link's.
    bus_speed = round(speed * 2 * (ranks - 1) / ranks)
    return (
        f"{speed / 1e9:.3g} GB/s for {mebibytes} MiB (bus bandwidth {bus_speed / 1e9:.3g} GB/s)",
        {"bytes": values.nbytes, "bytes_per_second": speed, "bus_bytes_per_second": bus_speed},
    )
