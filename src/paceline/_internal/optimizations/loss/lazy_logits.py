"""Logits that are computed only if something other than cross-entropy needs them.

The work is done below autograd, so gradients, hooks, views and writes in place mean what they do for any tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from paceline._internal.core.torch_private import autograd as private
from paceline._internal.core.torch_private.pytree import tree_map_only
from paceline._internal.optimizations.loss.deferred import Layout, Operation, deferred

# These read a tensor's memory without an operator.
_EXPORTS = Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.as_subclass
_MEMORY = Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_
_CUDA_INTERFACE = vars(Tensor)["__cuda_array_interface__"].__get__
_NEED_STORAGE = frozenset({*_EXPORTS, *_MEMORY, _CUDA_INTERFACE, Tensor.__repr__, Tensor.__format__})
# These give the script the gradient of the logits, which the chunked loss would otherwise never make.
_SEE_THE_GRADIENT = frozenset({Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad})
# ZeRO 3 puts this after every module, to gather its weights when the backward pass gets there. It changes nothing.
_ZERO_GATHERS = "PreBackwardFunctionForModuleBackward"
# DDP copies its outputs through this when it looks for unused weights. It passes their gradients on as they are.
_DDP_COPIES = "DDPSinkBackward"


@dataclass(eq=False)
class Source:
    """The inputs of the output layer. They are copies, since a script may read the logits after the optimizer's step.

    Attributes:
        hidden: One row for each position.
        cross_entropy: Takes the arguments of torch's function. It returns `None` for those that it cannot handle.
        on_build: Is called whenever the logits are computed.
        shares_weight: `weight` is copied only when the layer's own is written to.
        is_watched: The script has asked for the gradient of the logits.
        scaling_hooks: DeepSpeed's hooks on the logits, which scale their gradient unless it has scaled the loss.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    cross_entropy: Callable[..., Tensor | None]
    on_build: Callable[[], None]
    shares_weight: bool = False
    is_watched: bool = False
    scaling_hooks: list[Callable[[Tensor], Tensor]] = field(default_factory=list)

    def stop_sharing(self) -> None:
        """The logits outlive their backward pass. Otherwise the step would move the layer's weight to a new address."""
        if self.shares_weight:
            self.weight.data, self.shares_weight = self.weight.detach().clone(), False

    def gradient_is_needed(self) -> bool:
        """Asked in the backward pass."""
        probe = torch.ones(())
        return self.is_watched or any(hook(probe) is not probe for hook in self.scaling_hooks)


class LazyLogits(Tensor):
    """The result of a linear layer, or of views and element-wise operations on that.

    Attributes:
        steps: The operations from the layer's result to this tensor.
        viewed: The tensor that this one is a view of, if it is one.
        copied: The input of the latest copy that was made with gradients off, as inside an `autograd.Function`.
    """

    source: Source
    plan: Layout
    steps: tuple[Operation, ...]
    viewed: LazyLogits | None
    value: Tensor | None
    copied: LazyLogits | None = None

    @staticmethod
    def of(source: Source, plan: Layout, steps: tuple[Operation, ...], viewed: LazyLogits | None) -> LazyLogits:
        lazy = private.tensor_without_storage(LazyLogits, plan.meta, source.hidden.device)
        lazy.source, lazy.plan, lazy.steps, lazy.viewed, lazy.value = source, plan, steps, viewed, None
        return lazy

    def build(self) -> Tensor:
        """The values, outside autograd. Views share them, so a write to one shows in the others."""
        if self.value is None and self.viewed is not None:
            self.value = self.steps[-1](self.viewed.build())
        elif self.value is None:
            source = self.source
            source.on_build()
            # A value made in inference mode could not be saved for a later backward pass.
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(source.hidden.device.type, enabled=False):
                value = functional.linear(source.hidden, source.weight, source.bias)
                for step in self.steps:
                    value = step(value)
            self.value = value
        return self.value

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.cross_entropy and args and is_unbuilt(args[0]):
            if (loss := args[0].source.cross_entropy(*args, **kwargs)) is not None:
                return loss
        elif func is Tensor.__deepcopy__:
            return args[0].build().clone().requires_grad_(args[0].requires_grad)
        elif func in _NEED_STORAGE:
            args = (_Build.apply(args[0]), *args[1:])  # type: ignore[no-untyped-call]
        elif func is Tensor.register_hook and str(getattr(args[-1], "__module__", "")).startswith("deepspeed."):
            args[0].source.scaling_hooks.append(args[-1])
        elif func in _SEE_THE_GRADIENT and not _is_of_an_engine(args[-1]):
            tree_map_only(LazyLogits, lambda each: setattr(each.source, "is_watched", True), (args, kwargs))
        return private.call_past_torch_function(func, args, kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LazyLogits):
            step = Operation(func, tuple(args[1:]), kwargs)
            if func is torch.ops.aten.detach.default:  # Autograd saves tensors with this, and insists on the class.
                return LazyLogits.of(first.source, first.plan.with_meta_of(first), (*first.steps, step), first)
            if is_unbuilt(first) and (plan := deferred(first.plan, step, len(first.source.hidden), first.device)):
                lazy = LazyLogits.of(first.source, plan, (*first.steps, step), first if func.is_view else None)
                is_hidden_copy = func is torch.ops.aten.clone.default and not torch.is_grad_enabled()
                lazy.copied = first if is_hidden_copy else first.copied
                return lazy
        built: dict[int, LazyLogits] = {}

        def build(lazy: LazyLogits) -> Tensor:
            built[id(lazy.build())] = lazy
            return lazy.build()

        real_args, real_kwargs = tree_map_only(LazyLogits, build, (args, kwargs))
        # An operation in place returns its argument.
        result = tree_map_only(Tensor, lambda each: built.get(id(each), each), func(*real_args, **real_kwargs))
        return (
            private.mirror_layout_change(func, args, kwargs, result) if torch.Tag.inplace_view in func.tags else result
        )


def is_unbuilt(value: object) -> bool:
    """Whether these are lazy logits that nothing can have written to."""
    while isinstance(value, LazyLogits) and value.value is None:
        if value.viewed is None:
            return True
        value = value.viewed
    return False


def lazy_linear(source: Source, leading_shape: torch.Size) -> Tensor:
    inputs = source.hidden, source.weight, source.bias
    logits: Tensor = _Linear.apply(source, leading_shape, *inputs)  # type: ignore[no-untyped-call]
    return logits


def has_plain_history(logits: LazyLogits) -> bool:
    """Whether only torch's own operations lie between the layer and these logits, with no `detach`."""
    node = logits.grad_fn
    while node is not None and (not private.is_python_node(node) or type(node).__name__ == _ZERO_GATHERS):
        if type(node).__name__ == _ZERO_GATHERS:  # It would make zeros for the gradient that it does not get.
            cast(Any, node).set_materialize_grads(False)
        node = node.next_functions[0][0] if node.next_functions else None
    if node is not None and type(node).__name__.endswith(_DDP_COPIES) and (inner := logits.copied) is not None:
        return any(each is inner.grad_fn for each, _ in node.next_functions) and has_plain_history(inner)
    return getattr(node, "is_output_layer", False)


def _is_of_an_engine(hook: Any) -> bool:
    """FSDP hooks every output of a unit, only to learn when the backward pass gets there."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Source, shape: torch.Size, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Any:
        ctx.is_output_layer, ctx.source = True, weakref.ref(source)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        step = Operation(torch.ops.aten.view.default, ([*shape, len(weight)],), {})
        return LazyLogits.of(source, Layout.of_linear(shape, len(weight), hidden.dtype), (step,), None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if (source := ctx.source()) is not None:
            source.stop_sharing()
        if gradient is None:
            return (None,) * 5
        hidden, weight = ctx.saved_tensors
        rows, needs = gradient.reshape(-1, len(weight)), ctx.needs_input_grad
        products = rows @ weight if needs[2] else None, rows.T @ hidden if needs[3] else None
        return None, None, *products, rows.sum(0) if needs[4] else None


class _Build(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        return logits.build().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
