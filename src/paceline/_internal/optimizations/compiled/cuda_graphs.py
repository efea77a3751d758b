"""The optimisation that replays each compiled block as a CUDA graph, as torch's `reduce-overhead` mode does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from paceline._internal.core.forward_wrappers import Forward
from paceline._internal.core.torch_private import compiler
from paceline._internal.core.torch_private.pytree import tree_map_only
from paceline._internal.optimizations.compiled.blocks import Block
from paceline._internal.optimizations.compiled.call import Call, Shapes
from paceline._internal.optimizations.compiled.compile import BlockForward, Compile
from paceline._internal.optimizations.compiled.program import NOT_RUN
from paceline._internal.optimizations.trial.comparison import Trials
from paceline._internal.strategies.cuda_graphs import guard_gradients
from paceline._internal.strategies.unwrap import fsdp_units

DEVICE_TYPE = "cuda"
# The blocks, of all models, whose backward pass may still come. Autograd frees each value with what it has saved.
_awaiting_backward: weakref.WeakValueDictionary[Block, Tensor] = weakref.WeakValueDictionary()


class _ReplayedForward(BlockForward):
    pass


class CudaGraphs(Compile):
    """Only the first batch's shapes are recorded. Any other call goes on to `compile`, or to the plain code."""

    name = "cuda_graphs"
    wrapper = _ReplayedForward
    inductor_options: ClassVar[dict[str, Any]] = {"triton.cudagraphs": True}

    _is_guarded = False

    @functools.cached_property
    def is_dynamic(self) -> bool:
        return False

    def obstacle(self) -> str | None:
        if self.loop.strategy.process.device.type != DEVICE_TYPE:
            return "this device has no CUDA graphs"
        if fsdp_units(self.model):
            return "FSDP gathers the weights to new addresses at every step"
        return super().obstacle()

    def apply(self) -> None:
        super().apply()
        if self.is_kept and not self._is_guarded:
            self._is_guarded = True
            guard_gradients(self.model, ())

    def warm_up(self, trials: Trials) -> None:
        """torch runs a graph's kernels once, records them the second time, and only then replays them."""
        for _ in range(2):
            trials.run(self)

    def check_graph(self, traced: Forward, compiled: Forward, arguments: Sequence[Any]) -> str | None:
        """A call with copies of the weights would become a part of the recording."""
        return None

    def run(self, block: Block, forward: Forward, call: Call, example: Shapes) -> Any:
        # A graph holds on to its activations, which is what checkpointing and offloading are there to avoid.
        if block in _awaiting_backward or compiler.has_saved_tensor_hooks() or compiler.is_in_backward():
            return NOT_RUN
        if not _awaiting_backward:  # This frees the graphs' memory. Left to itself, torch may do so too early.
            torch.compiler.cudagraph_mark_step_begin()
        call.arguments = tree_map_only(Tensor, _with_copied_gradient, call.arguments)
        outputs = super().run(block, forward, call, example)

        def copied(output: Tensor) -> Any:
            if not output.requires_grad or block in _awaiting_backward:
                return output.clone()
            token = _awaiting_backward[block] = torch.empty(0)
            return _Copy.apply(output, token)  # type: ignore[no-untyped-call]

        outputs, call.stand_in.states = tree_map_only(Tensor, copied, (outputs, call.stand_in.states))
        return outputs


class _Copy(torch.autograd.Function):
    """Takes an output out of the graph's memory, and keeps the token for as long as a backward pass is possible."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor) -> Tensor:
        ctx.save_for_backward(token)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _with_copied_gradient(tensor: Tensor) -> Tensor:
    """An input's gradient may end up with the script, as in adversarial training."""
    if not tensor.requires_grad:
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda gradient: None if gradient is None else gradient.clone())
    return view
