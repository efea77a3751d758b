"""The part of a model that one rank holds.

A weight of another stage stays in the model as an empty parameter. So names, ties and an optimizer's groups are the
same on every rank, and the same as without a pipeline.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private.module import parameter_table, replace_table, submodule_table
from paceline._internal.core.transformers_private.model import declare_structure, no_split_modules, tp_plan
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp.param_init import slot_of
from paceline._internal.strategies.pipeline.absent_weight import AbsentWeight, show_in_state_dicts
from paceline._internal.strategies.pipeline.partition import Partition
from paceline._internal.strategies.pipeline.remote_tensor import RemoteTensor
from paceline._internal.strategies.state.elsewhere import held_elsewhere


class LocalModules(nn.Module):
    """This rank's modules, under the names that they have in the model. FSDP and tensor parallelism split this.

    Calling it runs a function while its weights are gathered.
    """

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class LocalPart:
    """Frees the weights of other stages, and gives this rank's the values that rank 0 has. All ranks build it.

    Args:
        stages: This rank's pipeline.
        is_first_pipeline: It has rank 0. The others get their values from it when their stages are sharded.
        widens: Trainable 16-bit weights are about to get fp32.
    """

    def __init__(
        self, model: nn.Module, partition: Partition, world: Group, stages: Group, is_first_pipeline: bool, widens: bool
    ) -> None:
        self.model, self.partition, self.rank, self.device = model, partition, stages.rank, world.device
        self.is_running = False
        self.absent: dict[str, torch.Tensor] = {}  # The tensors of other stages, as a state dict has them.
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers(remove_duplicate=False))}
        valueless = world.broadcast_object({name for name, each in tensors.items() if each.is_meta})
        in_blocks, own = tuple(f"{name}." for name in partition.blocks), partition.parameters_of(self.rank)
        outlines: dict[torch.Tensor, torch.Tensor] = {}
        for name, tensor in tensors.items():
            is_weight = isinstance(tensor, nn.Parameter)
            is_held = tensor in own if is_weight else partition.buffer_holders.get(name, self.rank) == self.rank
            is_everywhere = not is_weight and not name.startswith(in_blocks)
            if name not in valueless and (is_everywhere or is_first_pipeline):
                value = _from_first_rank(tensor, world if is_everywhere else stages)
                if is_everywhere or is_held:
                    self._assign(name, tensor, value.to(self.device) if is_everywhere else value)
            if not is_held:
                is_widened = widens and tensor.requires_grad and tensor.dtype in (torch.float16, torch.bfloat16)
                dtype = torch.float32 if is_widened else tensor.dtype
                outlines[tensor] = self.absent[name] = AbsentWeight.of(held_elsewhere(tensor.shape, dtype))
                if not is_everywhere:
                    self._assign(name, tensor, torch.empty((0, *tensor.shape[1:]), dtype=dtype, device=self.device))
        self._absent_weights = {
            name: each for name, each in model.named_parameters(remove_duplicate=False) if each in outlines
        }
        self.absent |= {name: outlines[each] for name, each in self._absent_weights.items()}
        self.placeholders = set(self._absent_weights.values())
        self.modules = self._view(model, LocalModules())
        self._stand_ins: list[tuple[dict[str, Any], str, RemoteTensor]] = []

    @property
    def blocks(self) -> list[nn.Module]:
        partition = self.partition
        stages = range(self.rank, partition.stages, partition.ranks)
        return [self.model.get_submodule(partition.blocks[at]) for stage in stages for at in partition.blocks_of(stage)]

    def finish(self, compute_dtype: torch.dtype | None) -> None:
        """Call this once the modules are sharded. `compute_dtype` is what FSDP casts weights to."""
        for name in self._absent_weights:
            (module, attribute), like = slot_of(self.model, name), self.absent[name]
            dtype = compute_dtype if compute_dtype is not None and like.is_floating_point() else like.dtype
            remote = RemoteTensor.of(name, like.shape, dtype, self.device)
            self._stand_ins.append((parameter_table(module), attribute, remote))
        for name, module in self.model.named_modules():
            if module is not self.model and self.rank not in self.partition.holders.get(module, {self.rank}):
                module.register_forward_pre_hook(functools.partial(self._require_running, name))
        show_in_state_dicts(self.model, self.absent)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The model's forward sees other stages' weights with their true shapes."""
        placeholders = [table[name] for table, name, _ in self._stand_ins]
        for table, name, remote in self._stand_ins:
            table[name] = remote
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False
            for (table, name, _), placeholder in zip(self._stand_ins, placeholders, strict=True):
                table[name] = placeholder

    def is_stand_in(self, tensor: RemoteTensor) -> bool:
        return tensor.origin in self._absent_weights and any(tensor is each for _, _, each in self._stand_ins)

    def _require_running(self, name: str, *_: Any) -> None:
        if not self.is_running:
            raise called_directly(name)

    def _assign(self, name: str, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            set_value(tensor, value)
        else:
            setattr(*slot_of(self.model, name), value)

    def _view(self, module: nn.Module, view: nn.Module) -> nn.Module:
        """Fill `view` with what this rank holds of `module`. They share their tables, so both show FSDP's changes."""
        if self.rank in self.partition.holders.get(module, {self.rank}):
            replace_table(view, parameter_table(view), parameter_table(module))
        for name, child in submodule_table(module).items():
            weights = [] if child is None else [each in self.placeholders for each in child.parameters()]
            if child is not None and not (weights and all(weights)):
                submodule_table(view)[name] = self._view(child, nn.Module()) if any(weights) else child
        # Among its attributes are a transformers model's configuration and plans.
        vars(view).update({key: each for key, each in vars(module).items() if not hasattr(view, key)})
        declare_structure(view, no_split_modules(module), tp_plan(module))
        return view


def set_value(parameter: torch.Tensor, value: torch.Tensor) -> None:
    """The parameter stays the same object, which optimizers and tied layers hold."""
    parameter.grad = None
    if parameter.is_meta:
        successor = nn.Parameter(value, parameter.requires_grad)
        vars(successor).update(vars(parameter))
        torch.utils.swap_tensors(parameter, successor)
    else:
        parameter.data = value


def called_directly(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} was called outside the forward of the prepared model, and under pp_size no rank holds all the layers. "
        "Call the prepared model itself, on every rank."
    )


def _from_first_rank(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """In new memory on the other ranks, so that a file that they have mapped is not read."""
    if group.rank == 0:
        value = tensor.detach().contiguous()
    else:
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if tensor.is_meta else tensor.device)
    return group.broadcast(value, via_device=True) if value.numel() else value
