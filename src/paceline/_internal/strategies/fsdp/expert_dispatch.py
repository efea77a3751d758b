"""Sending each token to the ranks that hold its experts, and bringing the results back.

The model's own code computes the experts. For the length of its call, the module looks as if it had only this rank's.
"""

from __future__ import annotations

import contextlib
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.hooks import RemovableHandle

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.forward_wrappers import Forward, ForwardWrapper, wrap_forward
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.torch_private.module import buffer_table, parameter_table
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp.all_to_all import exchange

CALL = (
    "Expert parallelism needs a module that is called with three tensors: the tokens, the indices of each token's "
    "experts, and the weights of those experts."
)
_COUNT = re.compile(r"n(um)?_\w*experts")


@dataclass(frozen=True)
class Experts:
    """What `dispatch_tokens` needs to know of a module.

    Attributes:
        name: Its path in the model.
        count: How many experts it has over all ranks.
        interleaved: The layers whose weight has the experts' columns in turns, as LoRA's second matrix has.
    """

    name: str
    count: int
    interleaved: frozenset[nn.Module]


class ReturningGradients:
    """The gradients that this rank's loss sends to the experts. It takes hooks as a tensor does.

    An expert's weight gets gradients from the batches of many ranks, so a hook there cannot single out this rank's.
    """

    def __init__(self) -> None:
        self._hooks: OrderedDict[int, Callable[[Tensor], Tensor]] = OrderedDict()

    def register_hook(self, hook: Callable[[Tensor], Tensor]) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def __call__(self, gradient: Tensor) -> Tensor:
        for hook in self._hooks.values():
            gradient = hook(gradient)
        return gradient


_returning: weakref.WeakKeyDictionary[nn.Module, ReturningGradients] = weakref.WeakKeyDictionary()


def dispatch_tokens(module: nn.Module, experts: Experts, group: Group, tensor_parallel: DeviceMesh | None) -> None:
    _returning[module] = ReturningGradients()
    wrap_forward(module, DispatchingForward, module, experts, group, tensor_parallel)


def spread_experts(models: Iterable[nn.Module]) -> dict[nn.Module, ReturningGradients]:
    """The modules of these models whose experts are spread over ranks."""
    modules = (module for model in models for module in model.modules()) if _returning else ()
    return {module: _returning[module] for module in modules if module in _returning}


class DispatchingForward(ForwardWrapper):
    stays_inner = True

    def __init__(
        self, function: Forward, module: nn.Module, experts: Experts, group: Group, tensor_parallel: DeviceMesh | None
    ) -> None:
        super().__init__(function)
        self._module, self._experts, self._group, self._tensor_parallel = module, experts, group, tensor_parallel
        self._held = experts.count // group.size
        self._is_checked = any(type(each).__module__.startswith("transformers.models.") for each in module.modules())
        self._run = torch.compiler.disable(self._dispatch)  # The sizes of its tensors depend on the data.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        keys = self._roles(given)
        tokens, choices, weights = (given[key] for key in keys)
        batch_shape = tokens.shape[:-1]
        choice_shape = (-1,) * (choices.ndim - len(batch_shape))
        top_k = choices.shape[-1] if choice_shape else 1

        def compute(rows: Tensor, indices: Tensor, factors: Tensor) -> Tensor:
            shape = (*(1,) * (len(batch_shape) - 1), len(rows))
            local = rows.view(*shape, -1), indices.view(*shape, *choice_shape), factors.view(*shape, *choice_shape)
            values: dict[Any, Any] = given | dict(zip(keys, local, strict=True))
            positional = [values.pop(index) for index in range(len(args))]
            with self._own_experts():
                output = self.__wrapped__(*positional, **values)
            if not isinstance(output, Tensor) or output.shape[:-1] != shape:
                raise UnsupportedError(
                    f"{self._experts.name} must return one tensor with a row for each token, which is the weighted sum "
                    "of the token's experts. Move whatever else it returns to the module that calls it."
                )
            return output.reshape(len(rows), -1)

        if not self._is_checked and top_k > 1:
            self._check_single_choices(compute, tokens, choices, weights)
            self._is_checked = True
        flat = [tokens.reshape(-1, tokens.shape[-1]), choices.reshape(-1, top_k), weights.reshape(-1, top_k)]
        mesh = self._tensor_parallel
        if mesh is not None:  # Its ranks have the same tokens, so each sends a share of them.
            flat = [DTensor.from_local(each, mesh).redistribute(mesh, [Shard(0)]).to_local() for each in flat]
        results = self._route(compute, *flat)
        width = results.shape[-1]
        if mesh is not None:
            whole = torch.Size((batch_shape.numel(), width))
            share = results.sum(1, dtype=results.dtype)
            results = DTensor.from_local(share, mesh, [Shard(0)], shape=whole, stride=(width, 1)).full_tensor()[:, None]
        # The sum comes last, since FSDP's hook on a view is lost if the model changes that view in place.
        return results.view(*batch_shape, results.shape[1], width).sum(-2, dtype=results.dtype)

    def _route(self, compute: Callable[..., Tensor], tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The weighted result of each of each token's choices."""
        group, count, held = self._group, self._experts.count, self._held
        # Routers mark a dropped token with an index that no expert has.
        wanted = choices.flatten().long()
        wanted = wanted.masked_fill((wanted < 0) | (wanted > count), count)
        leaving = wanted.new_zeros(count + 1).scatter_add_(0, wanted, torch.ones_like(wanted))[:count]
        arriving = group.all_to_all(leaving, [held] * group.size, [held] * group.size)
        # The one wait for the device: an all-to-all takes its sizes from the host.
        sent, received = torch.stack([leaving, arriving]).view(2, group.size, held).sum(2).tolist()
        order = wanted.argsort(stable=True)[: sum(sent)]
        rows, factors = exchange(group, sent, received, tokens[order // choices.shape[1]], weights.flatten()[order])
        indices = torch.arange(count, device=wanted.device) % held
        indices = indices.repeat_interleave(arriving, output_size=len(rows)).to(choices.dtype)
        if len(rows):
            results = compute(rows, indices, factors)
        else:  # Other ranks wait for this one's backward pass, and for gradients of its weights. They are zero.
            rows, factors = nn.functional.pad(rows, (0, 0, 0, 1), value=1), nn.functional.pad(factors, (0, 1))
            results = compute(rows, indices.new_zeros(1), factors)[:0]
        (returned,) = exchange(group, received, sent, results)
        if returned.requires_grad:
            returned.register_hook(_returning[self._module])
        in_order = returned.new_zeros(len(wanted), returned.shape[1]).index_put_((order,), returned)
        return in_order.view(*choices.shape, returned.shape[1])

    @torch.no_grad()
    def _check_single_choices(
        self, compute: Callable[..., Tensor], tokens: Tensor, choices: Tensor, weights: Tensor
    ) -> None:
        """Each choice arrives as a row of its own, so those rows must add up to what the usual call gives."""
        rows, top_k, generator = 6, choices.shape[-1], torch.Generator().manual_seed(0)
        probe = torch.randn(rows, tokens.shape[-1], generator=generator, device="cpu").to(tokens)
        indices = ((torch.arange(rows)[:, None] + torch.arange(top_k)) % self._held).to(choices)
        factors = (0.1 + torch.rand(rows, top_k, generator=generator, device="cpu")).to(weights)
        factors[:, : -self._held] = 0  # A router never gives a token one expert twice.
        with contextlib.ExitStack() as undo:
            for module in self._module.modules():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            for buffer in self._module.buffers():
                undo.callback(buffer.data.copy_, buffer.clone())
            usual = compute(probe.clone(), indices, factors.clone()).float()
            try:
                single = compute(probe.repeat_interleave(top_k, 0), indices.flatten(), factors.flatten()).float()
                agrees = (single.view(rows, top_k, -1).sum(1) - usual).norm() <= 0.05 * usual.norm()
                differs = ~agrees & usual.isfinite().all()
            except (RuntimeError, IndexError, ValueError, AssertionError):
                differs = torch.ones((), device=usual.device)
        if self._group.all_reduce(differs.float()):
            raise UnsupportedError(
                f"Under ep_size, {self._experts.name} gets each of a token's {top_k} choices as a row with one index, "
                "and those rows do not add up to its usual result. Take top_k from the shape of the indices, and "
                "normalise the router's weights before the call."
            )

    def _roles(self, given: dict[int | str, Any]) -> tuple[int | str, int | str, int | str]:
        """Which arguments are the tokens, the indices and the weights."""
        tensors = {key: each for key, each in given.items() if isinstance(each, Tensor)}
        indices = [key for key, each in tensors.items() if not each.is_floating_point()]
        if len(tensors) == 3 and len(indices) == 1:
            shape = tensors[indices[0]].shape
            first, second = (key for key in tensors if key not in indices)
            for tokens, weights in ((first, second), (second, first)):
                if tensors[weights].shape == shape and tensors[tokens].shape[:-1] in (shape, shape[:-1]):
                    return tokens, indices[0], weights
        found = ", ".join(f"{tuple(each.shape)} in {each.dtype}" for each in tensors.values())
        raise UnsupportedError(f"{self._experts.name} was called with {found or 'no tensor'}. {CALL}")

    @contextlib.contextmanager
    def _own_experts(self) -> Iterator[None]:
        count, held = self._experts.count, self._held
        own = slice(self._group.rank * held, (self._group.rank + 1) * held)
        with contextlib.ExitStack() as undo:
            for module in self._module.modules():
                weights = {name: _local(each) for name, each in parameter_table(module).items() if is_dtensor(each)}
                if module in self._experts.interleaved:
                    weights["weight"] = weights["weight"].unflatten(1, (-1, count))[..., own].flatten(1)
                buffers = module.named_buffers(recurse=False)
                counts = (name for name, each in vars(module).items() if type(each) is int and each == count)
                for table, shown in (
                    (parameter_table(module), weights),
                    (buffer_table(module), {name: each[own] for name, each in buffers if each.shape[:1] == (count,)}),
                    (vars(module), dict.fromkeys(filter(_COUNT.fullmatch, counts), held)),
                ):
                    undo.callback(table.update, {name: table[name] for name in shown})
                    table.update(shown)
            yield


def _local(weight: DTensor) -> Tensor:
    """A weight that all experts share gets a part of its gradient on each rank."""
    local = weight.to_local(grad_placements=[Partial()] if weight.placements == (Replicate(),) else None)
    # PEFT puts a parametrization on frozen weights, which would turn a plain tensor into a buffer.
    return local if weight.requires_grad else nn.Parameter(local, requires_grad=False)
