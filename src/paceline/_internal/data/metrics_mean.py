"""An exact weighted mean over a sharded loader."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.data.iteration import active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.runtime.distributed.group import Group


def mean_over(loader: PreparedLoader, function: Callable[[Any], Any], group: Group) -> Any:
    sums: dict[Any, Any] = {}
    weights: dict[Any, Any] = {}
    for batch in loader.batches(pad=False):
        current = active_iterations.over(loader)
        assert current is not None
        info = current.info
        result = function(batch)  # Also for a padding batch, since the model may communicate.
        if not info.real:
            continue
        values, given = result if isinstance(result, tuple) and len(result) == 2 else (result, info.size)
        weight = _wide(given)
        if values is None or weight.numel() != 1:
            raise SettingError("mean_over's function must return the batch's mean, or (mean, one weight).")
        for key, value in values.items() if isinstance(values, Mapping) else [(None, values)]:
            mean = _wide(value)
            # A number on the CPU goes into the device's kernels as an argument, where a copy would make the host wait.
            weight = weight.reshape(()) if weight.is_cpu else weight.reshape(()).to(mean.device)
            weighted = mean * weight
            # A mean over nothing is NaN, and must not spread.
            if not weight.is_cpu:
                weighted = torch.where(weight > 0, weighted, 0)
            elif not weight > 0:
                weighted = torch.zeros_like(weighted)
            sums[key] = sums.get(key, 0) + weighted
            weights[key] = weights.get(key, 0) + weight
    reports = group.all_gather_object("mean_over", {key: (sums[key].cpu(), weights[key].cpu()) for key in sums})
    means = {}
    for key in dict.fromkeys(key for report in reports for key in report):
        parts = [report[key] for report in reports if key in report]
        mean = torch.stack([part[0] for part in parts]).sum(0) / torch.stack([part[1] for part in parts]).sum()
        means[key] = mean.item() if mean.numel() == 1 else mean
    if not means:
        raise UsageError("mean_over got a loader without batches. Check the dataset, and drop_last.")
    return means.get(None, means)


def _wide(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to(torch.float32 if value.is_mps else torch.float64)
    return torch.as_tensor(value, dtype=torch.float64)
