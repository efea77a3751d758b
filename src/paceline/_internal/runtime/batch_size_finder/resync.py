"""Keeping replicas equal after an attempt in which some ranks stepped and others ran out of memory."""

from __future__ import annotations

import contextlib
import gc
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.core.errors import UsageError
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime.distributed.group import Group

_COMPARING = "find_executable_batch_size, to compare the steps taken"


class OptimizerSteps:
    """An optimizer that outlives an attempt must have taken the same steps on every rank, or the replicas drift."""

    def __init__(self) -> None:
        self._count, self._is_mid_step = 0, False
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._uneven: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._uneven_shards = WeakIdKeyDictionary()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._count, self._is_mid_step = 0, False
        self._stepped.clear()
        with register_optimizer_step_pre_hook(self._check), register_optimizer_step_post_hook(self._record):
            yield

    def compare(self, voters: Group, summary: str) -> None:
        counts, mid_step = zip(*voters.all_gather_object(_COMPARING, (self._count, self._is_mid_step)), strict=True)
        is_uneven = len(set(counts)) > 1
        if is_uneven:
            self._uneven.update(dict.fromkeys(self._stepped, summary))
        if voters.size > 1 and (is_uneven or any(mid_step)):
            # Nothing else knows of them all, since a script may make its own.
            for each in gc.get_objects():
                if issubclass(type(each), DistributedDataParallel):
                    _broadcast_before_training(each)
                elif issubclass(type(each), torch.Tensor) and is_dtensor(each):
                    self._uneven_shards[each] = summary

    def _check(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._uneven:
            raise UsageError(
                f"{self._uneven[optimizer]} before a step that other ranks took, so this optimizer's state differs "
                "between them. Make the optimizer inside the function, or pass a smaller starting_batch_size."
            )
        if self._uneven_shards:
            self._check_shards([parameter for group in optimizer.param_groups for parameter in group["params"]])
        self._is_mid_step = True

    def _check_shards(self, parameters: list[torch.Tensor]) -> None:
        summary = next((self._uneven_shards[each] for each in parameters if each in self._uneven_shards), None)
        if summary is not None and any(map(_has_copies, parameters)):
            raise UsageError(
                f"{summary} before a step that other ranks took, so the copies of this sharded model's weights differ. "
                "Make and prepare the model inside the function, or pass a smaller starting_batch_size."
            )

    def _record(self, optimizer: Optimizer, *_: Any) -> None:
        self._count, self._is_mid_step = self._count + 1, False
        self._stepped.add(optimizer)


def _broadcast_before_training(wrapper: DistributedDataParallel) -> None:
    """Give all replicas the first one's weights, as a new wrapper would, if this one is trained again."""

    def broadcast_weights(*_: Any) -> None:
        if not torch.is_grad_enabled():  # One rank may be evaluating alone.
            return
        for name, parameter in wrapper.module.named_parameters():
            is_replicated = type(parameter.data) is torch.Tensor and name not in wrapper.parameters_to_ignore
            if parameter.requires_grad and is_replicated:
                weights = parameter.detach().contiguous()
                torch.distributed.broadcast(weights, group=wrapper.process_group, group_src=0)
                parameter.detach().copy_(weights)
        handle.remove()

    handle = wrapper.register_forward_pre_hook(torch.compiler.disable(broadcast_weights))


def _has_copies(parameter: Any) -> bool:
    """Whether another rank holds the same numbers."""
    if not is_dtensor(parameter):
        return True
    sizes = [
        size
        for size, way in zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        if not way.is_replicate()
    ]
    return math.prod(sizes) < torch.distributed.get_world_size()
