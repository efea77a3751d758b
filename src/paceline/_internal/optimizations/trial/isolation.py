"""Running a model's forward and backward passes so that nothing remains of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from paceline._internal.core.torch_private.autograd import hooks_after_accumulation
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.core.torch_private.module import (
    buffer_table,
    hook_tables,
    parameter_table,
    refresh_flat_weights,
)
from paceline._internal.loop.padding_batches import BufferGuard
from paceline._internal.runtime import rng
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.state.model_tensors import reshard
from paceline._internal.strategies.unwrap import fsdp_units

# Their hooks are a part of how the model computes. Other hooks are the script's, which would record the trials.
_LIBRARIES = frozenset({"torch", "torchao", "paceline", "transformers", "peft", "deepspeed", "diffusers"})
_MOST_BYTES_COPIED = {"cpu": 1 << 28}
_MOST_BYTES_COPIED_FROM_A_DEVICE = 1 << 31


class Isolation:
    """Few models write to their weights in a forward pass. The first run finds out which weights, if any."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._written: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    @contextlib.contextmanager
    def run(self) -> Iterator[dict[str, torch.Tensor]]:
        """Gives the tensors that receive the gradients, by name."""
        model = self._model
        reshard(model)
        with contextlib.ExitStack() as undo:
            undo.enter_context(rng.preserved(self._device))
            undo.enter_context(self._weights_kept())
            for module in model.modules():
                _keep_attributes(module, undo)
                _suspend_own_hooks(module)
            # FSDP hands gradients to its own shards. Elsewhere new leaves keep DDP, ZeRO and all hooks unaware.
            yield _clear_gradients(model, undo) if fsdp_units(model) else _replace_parameters(model)

    @contextlib.contextmanager
    def _weights_kept(self) -> Iterator[None]:
        weights = {name: local_tensor(each).detach() for name, each in self._model.named_parameters()}
        weights = {name: each for name, each in weights.items() if type(each) is torch.Tensor and not each.is_meta}
        is_first = self._written is None
        copies = self._copies(weights) if is_first else {}
        sums = {name: _checksum(each) for name, each in weights.items()} if is_first else {}
        try:
            yield
        finally:
            if self._written is None:
                changed = [name for name, before in sums.items() if not torch.equal(_checksum(weights[name]), before)]
                self._written = [(weights[name], copies[name]) for name in changed if name in copies]
                for name in [name for name in changed if name not in copies][:1]:
                    warn(
                        f"The forward pass changes the weight {name}, which is too large to keep a copy of. The trials "
                        "of optimize=True repeat that change on the first batch. If that matters, remove optimize.",
                        every_process=True,
                    )
            for weight, copy in self._written:
                weight.copy_(copy)

    def _copies(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        room, copies = _MOST_BYTES_COPIED.get(self._device.type, _MOST_BYTES_COPIED_FROM_A_DEVICE), {}
        for name, weight in sorted(weights.items(), key=lambda item: item[1].nbytes):
            if (room := room - weight.nbytes) >= 0:
                copies[name] = weight.to("cpu", copy=True)
        return copies


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of the bits, so that NaN equals itself. The sum wraps around, and so needs no wider copy of the tensor."""
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    bits = tensor.reshape(-1).view(kind)
    return bits.sum(dtype=kind)


def _keep_attributes(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Buffers, counters, caches and hooks go back to what they were."""
    attributes = vars(module)
    for container in [attributes, *attributes.values()]:
        if isinstance(container, (dict, list, set)):
            undo.callback(_refill, container, container.copy() if type(container) is dict else _plain(container))
    for parameter in filter(lambda each: each is not None, parameter_table(module).values()):
        if type(parameter) is nn.Parameter:
            undo.callback(setattr, parameter, "data", parameter.data)
    for value in [*attributes.values(), *buffer_table(module).values()]:
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif type(value) is torch.Tensor and not value.is_meta and not value.is_inference() and not value.grad_fn:
            undo.callback(_put_back, value, value.data, value.detach().clone())


def _plain(container: dict[Any, Any] | list[Any] | set[Any]) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, content: Any) -> None:
    now, before = (list(each.items() if isinstance(each, dict) else enumerate(each)) for each in (container, content))
    if len(now) != len(before) or any(a[1] is not b[1] for a, b in zip(now, before, strict=True)):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(content)


def _put_back(tensor: torch.Tensor, data: torch.Tensor, value: torch.Tensor) -> None:
    tensor.data = data
    if data.layout is not torch.strided or not torch.equal(data, value):  # An expanded tensor takes no copy.
        data.copy_(value)


def _suspend_own_hooks(module: nn.Module) -> None:
    for table in hook_tables(module):
        for key in [key for key, hook in table.items() if _is_suspended(hook)]:
            del table[key]


def _is_suspended(hook: Callable[..., Any]) -> bool:
    """The guard of a padding batch lends its copies once, and must do so to the script's own pass."""
    return _package_of(hook) not in _LIBRARIES or isinstance(getattr(hook, "__self__", None), BufferGuard)


def _package_of(hook: Callable[..., Any]) -> str:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0]


def _replace_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    leaves = {each: nn.Parameter(each.detach()) for each in trainable.values()}
    for parameter, leaf in leaves.items():
        vars(leaf).update(vars(parameter))
    for module in model.modules():
        table = parameter_table(module)
        table.update({name: leaves[each] for name, each in table.items() if each in leaves})
        if isinstance(module, nn.RNNBase):
            refresh_flat_weights(module)
    return {name: leaves[each] for name, each in trainable.items()}


def _clear_gradients(model: nn.Module, undo: contextlib.ExitStack) -> dict[str, torch.Tensor]:
    trainable: dict[str, torch.Tensor] = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for parameter in trainable.values():
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None
        hooks = hooks_after_accumulation(parameter)
        undo.callback(hooks.update, dict(hooks))
        hooks.clear()
    undo.callback(reshard, model)
    return trainable
