"""Running one stage on one micro-batch: the model's own forward, with the blocks of other stages left out.

Earlier blocks return stand-ins. The stage's first block gets the tensors that have arrived in their place, and the call
ends where the next stage's first block would begin.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private.pytree import tree_flatten, tree_unflatten
from paceline._internal.runtime import rng
from paceline._internal.strategies.pipeline.local_part import LocalPart, called_directly
from paceline._internal.strategies.pipeline.loss_terms import LossTerms
from paceline._internal.strategies.pipeline.microbatches import Batch
from paceline._internal.strategies.pipeline.outputs import TensorSpec, filled, leaves_of, map_leaves, outline
from paceline._internal.strategies.pipeline.remote_tensor import (
    RemoteTensor,
    first_remote,
    has_values,
    with_value,
    with_values,
)

_ROUTE = "_paceline_route"


class _StageEnd(BaseException):
    """No `except Exception` in a model catches it."""


@dataclass
class StageCall:
    """What one call is given, and what it finds.

    Attributes:
        own: The blocks that run. The call ends at the block after them, if there is one.
        results: The outline of each block's result. A call that learns adds those of its own blocks.
        receive: Takes the first block's flattened arguments, and gives the tensors for some of their places.
        seed: If given, dropout depends on it and on the block, and not on where the model is cut.
        arguments: The flattened arguments of each stage's first block that the call has reached.
        last_result: What the model's last block has returned.
    """

    batch: Batch
    own: range
    results: dict[int, Any]
    receive: Callable[[list[Any]], dict[int, torch.Tensor]] | None = None
    seed: int | None = None
    learns: bool = False
    arguments: dict[int, list[Any]] = field(default_factory=dict)
    last_result: Any = None
    output: Any = None
    terms: LossTerms | None = None


class StageRunner:
    """`forward` is the model's own."""

    def __init__(self, part: LocalPart, forward: Callable[..., Any]) -> None:
        self._part, self._forward = part, forward
        self._names, self._starts = part.partition.blocks, set(part.partition.starts)
        self.shifts_labels = any(
            kind in type(each).__name__
            for each in part.model.modules()
            for kind in ("CausalLM", "LMHead", "Conditional")
        )
        self._call: StageCall | None = None
        self._next, self._has_gradients, self._stack = 0, False, ExitStack()
        for index, name in enumerate(self._names):
            block = part.model.get_submodule(name)
            if _ROUTE in vars(block):
                raise UnsupportedError(f"{name} is a block that the model uses twice, and a stage must own its blocks.")
            block.__class__ = _routed(cast(Any, type(block)))
            vars(block)[_ROUTE] = functools.partial(self._run_block, index)

    def run(self, call: StageCall, autocast: dict[str, Any] | None) -> None:
        errors: list[Exception] = []

        def forward(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            """FSDP begins its backward pass at the tensors that this returns, and must see it return."""
            try:
                return self._run_forward(call, autocast, args, kwargs)
            except Exception as error:
                errors.append(error)
                return []

        self._part.modules(forward, *call.batch.args, **call.batch.kwargs)
        if errors:
            raise errors.pop()

    def _run_forward(self, call: StageCall, autocast: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        self._call, self._next, self._has_gradients = call, 0, torch.is_grad_enabled()
        self._reseed(call, "start")
        try:
            with ExitStack() as self._stack:
                if autocast is not None:
                    self._stack.enter_context(torch.autocast(**autocast))
                output = self._forward(*args, **kwargs)
        except _StageEnd:
            return [each for each in call.arguments[call.own.stop] if has_values(each) and each.requires_grad]
        finally:
            self._call = None
        if self._next < len(self._names):
            raise self._out_of_order(self._next)
        call.output = map_leaves(with_value, output)
        tensors = leaves_of(call.output, torch.Tensor)
        if (remote := first_remote(tensors)) is not None:
            raise remote.refusal("The model's output")
        return tensors

    def _run_block(self, index: int, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = self._call
        if call is None:
            if not self._part.is_running:
                raise called_directly(self._names[index])
            args, kwargs = with_values((args, kwargs))  # The backward pass recomputes the block's activations.
            return run(*args, **kwargs)
        if index != self._next:
            raise self._out_of_order(min(index, self._next))
        if self._has_gradients and not torch.is_grad_enabled():
            raise UnsupportedError(
                f"The model calls {self._names[index]} without gradients, as reentrant checkpointing does, and a "
                "pipeline would lose them there. Checkpoint with use_reentrant=False: for a transformers model, pass "
                'gradient_checkpointing_kwargs={"use_reentrant": False}.'
            )
        self._next += 1
        leaves, structure = tree_flatten((args, kwargs))
        if index in self._starts:
            call.arguments[index] = [with_value(each) for each in leaves]
        if index == call.own.stop:
            raise _StageEnd
        if index < call.own.start:
            return filled(call.results[index], functools.partial(self._stand_in, index, leaves))
        if index == call.own.start and call.receive is not None:
            for at, tensor in call.receive(leaves).items():
                # The model may use its variable again, as in `x + block(x)`.
                if isinstance(leaves[at], RemoteTensor) and not self._part.is_stand_in(leaves[at]):
                    leaves[at].value = tensor
                leaves[at] = tensor
        leaves = [with_value(each) for each in leaves]
        if (remote := first_remote(leaves)) is not None:
            raise remote.refusal(f"An argument of {self._names[index]}")
        args, kwargs = tree_unflatten(leaves, structure)
        self._reseed(call, index)
        result = run(*args, **kwargs)
        if call.learns:
            call.results[index] = outline(result, leaves)
        if self._next == len(self._names):
            call.last_result = result
            call.terms = self._stack.enter_context(LossTerms(call.batch, self.shifts_labels))
        return result

    def _stand_in(self, index: int, arguments: list[Any], spec: TensorSpec) -> RemoteTensor:
        shape = spec.shape if spec.like is None else arguments[spec.like].shape
        return RemoteTensor.of(self._names[index], shape, spec.dtype, self._part.device)

    def _reseed(self, call: StageCall, place: int | str) -> None:
        if call.seed is not None:
            rng.reseed(rng.derive_seed(call.seed, place), self._part.device)

    def _out_of_order(self, index: int) -> UnsupportedError:
        return UnsupportedError(
            f"A pipeline needs a model that calls each of its blocks once, in the order of their list, and "
            f"{self._names[index]} is not called so. Turn off layer drop, call block(...) rather than "
            "block.forward(...), or name the right blocks in pp_handler's split_points."
        )


@functools.lru_cache(maxsize=64)
def _routed(kind: Any) -> type[nn.Module]:
    """A hook would not do: transformers starts activation checkpointing in `__call__`, outside the hooks."""

    def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run, route = functools.partial(kind.__call__, block), vars(block).get(_ROUTE)
        return run(*args, **kwargs) if route is None else route(run, args, kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
