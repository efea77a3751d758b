"""Putting a model on an XLA device, and keeping the processes' copies of it equal."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import nn

from paceline._internal.core.errors import UsageError
from paceline._internal.runtime import xla
from paceline._internal.runtime.distributed.group import Group


def move_model(model: nn.Module, device: torch.device, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """`Module.to` makes new parameters on XLA, which unties weights and leaves optimizers with the old ones."""
    if any(parameter.device.type == "xla" for parameter in model.parameters()):
        _tie_again(model, optimizers)
    for name, parameter in model.named_parameters():
        if parameter.device == device:
            continue
        gradient, parameter.grad = parameter.grad, None
        moved = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        moved.__class__ = type(parameter)
        vars(moved).update(vars(parameter))
        try:
            torch.utils.swap_tensors(parameter, moved)
        except RuntimeError as error:
            parameter.grad = gradient
            raise UsageError(
                f"{name} cannot move to {device}, since something still refers to it ({error}). Delete the outputs "
                "of earlier forward passes, or prepare the model before running it."
            ) from None
        parameter.grad = None if gradient is None else gradient.to(device)
    model.to(device)


def _tie_again(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """The script has moved the model itself. A transformers model knows what was tied."""
    before = set(model.parameters())
    for module in model.modules():
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False) and hasattr(module, "tie_weights"):
            module.tie_weights()  # type: ignore[operator]
    dropped = before - set(model.parameters())
    for optimizer in optimizers if dropped else ():
        for group in optimizer.param_groups:
            group["params"][:] = [parameter for parameter in group["params"] if parameter not in dropped]


class XlaReplicas:
    """Averages the gradients that have changed since they were last averaged."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._models: list[weakref.ref[nn.Module]] = []
        self._changed: set[int] = set()
        self._watched: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def equalise(self, model: nn.Module) -> None:
        """Give every process the first one's weights, as DDP does."""
        if not self._follows(model) and any(parameter.requires_grad for parameter in model.parameters()):
            for tensor in (*model.parameters(), *model.buffers()):
                self._group.broadcast(tensor)

    def follow(self, model: nn.Module) -> None:
        if not self._follows(model):
            self._models.append(weakref.ref(model))

    def _watch_new_parameters(self) -> None:
        """Done before each average, since a move to the device or a resize after `prepare` makes new parameters."""
        for parameter in self._parameters() if self._group.size > 1 else ():
            if id(parameter) not in self._watched and (parameter.is_floating_point() or parameter.is_complex()):
                self._watched[id(parameter)] = parameter
                if parameter.grad is not None:
                    self._changed.add(id(parameter))
                is_trained = parameter.requires_grad  # A frozen one takes no hook, and may be thawed later.
                parameter.requires_grad_().register_post_accumulate_grad_hook(lambda each: self._changed.add(id(each)))
                parameter.requires_grad_(is_trained)

    def holds_stale_copies(self, parameters: list[torch.Tensor]) -> bool:
        """Whether these are what a move to the device has left behind."""
        if not parameters or any(each.device.type == "xla" or each.grad is not None for each in parameters):
            return False
        return set(self._parameters()).isdisjoint(parameters)

    def catch_up(self) -> None:
        """For gradients of a backward pass that the Accelerator has not seen, such as `loss.backward()`."""
        self._watch_new_parameters()
        if self._changed:
            self.average_gradients()

    def average_gradients(self) -> None:
        if self._group.size == 1:
            return
        self._watch_new_parameters()
        parameters = self._parameters()
        # Processes may have used different layers. They agree on the host, which does not wait for the device.
        is_used = self._group.all_reduce(torch.tensor([int(id(each) in self._changed) for each in parameters]))
        self._changed.clear()
        kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for parameter, uses in zip(parameters, is_used.tolist(), strict=True):
            if uses:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                kinds.setdefault((parameter.device, parameter.dtype), []).append(parameter.grad)
        with torch.no_grad():
            for gradients in kinds.values():
                if gradients[0].device.type == "xla" and xla.links_devices():
                    xla.average_over_devices(gradients)
                else:
                    self._average_on_host(gradients)

    def _average_on_host(self, gradients: list[torch.Tensor]) -> None:
        flat = torch.cat([gradient.flatten() for gradient in xla.on_host(gradients)])
        parts = (self._group.all_reduce(flat) / self._group.size).split([each.numel() for each in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape).to(gradient.device))

    def _follows(self, model: nn.Module) -> bool:
        return any(known() is model for known in self._models)

    def _parameters(self) -> list[torch.Tensor]:
        models = [model for known in self._models if (model := known()) is not None]
        return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))
