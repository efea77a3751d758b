"""The optimisation that compiles a model's repeated blocks."""

from __future__ import annotations

import enum
import functools
import gc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from paceline._internal.core.forward_wrappers import Forward, innermost_forward, unwrap_forward, wrap_forward
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private import compiler
from paceline._internal.core.torch_private.autograd import is_traced_or_transformed
from paceline._internal.core.transformers_private.checkpointing import around_checkpointed_part, checkpoints_itself
from paceline._internal.optimizations.base import Decision, Optimization, OptimizationWrapper
from paceline._internal.optimizations.compiled.blocks import Block, find_blocks
from paceline._internal.optimizations.compiled.call import Call, Shapes
from paceline._internal.optimizations.compiled.check import disagreement
from paceline._internal.optimizations.compiled.program import NOT_RUN, Program
from paceline._internal.optimizations.trial.comparison import Trials
from paceline._internal.optimizations.trial.margins import margin_for, types_in_use
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.regional_compilation import has_compiled_regions


class _Phase(enum.Enum):
    NOTING_SHAPES = enum.auto()
    ON_TRIAL = enum.auto()
    # The script's first step runs the plain code, to show whether it differentiates twice. Compiled code cannot.
    FIRST_STEP = enum.auto()
    TRAINING = enum.auto()


class BlockForward(OptimizationWrapper):
    """Activation checkpointing, offloading and FSDP's gathering stay outside the graph."""

    stays_inner = True

    def __init__(self, function: Forward, owner: Compile, block: Block) -> None:
        super().__init__(function)
        self._owner, self._block = owner, block

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        if not checkpoints_itself(self._block.module):
            return self._call(self.__wrapped__, *args, **kwargs)
        if isinstance(self.__wrapped__, BlockForward):
            return self.__wrapped__(*args, **kwargs)
        with around_checkpointed_part(self._block.module, self._call):
            return self.__wrapped__(*args, **kwargs)

    def _call(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return self._owner.call(self._block, forward, args, kwargs)


class _CompiledForward(BlockForward):
    pass


class Compile(Optimization):
    """`options["shapes"]` has, for each block, the shapes of the arguments that the first batch gave it on any rank."""

    name = "compile"
    wrapper: ClassVar[type[BlockForward]] = _CompiledForward
    inductor_options: ClassVar[dict[str, Any]] = {}

    _phase = _Phase.TRAINING
    _differentiates_twice = _has_warned = False

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self.model)

    @functools.cached_property
    def is_dynamic(self) -> bool:
        """Convolutions compile slowly for any size, and images seldom change theirs."""
        parts = (each for block in self.blocks for each in block.module.modules())
        return not any(isinstance(each, (nn.Conv2d, nn.Conv3d)) for each in parts)

    @functools.cached_property
    def program(self) -> Program:
        return Program(self.is_dynamic, self.inductor_options, self.check_graph)

    @property
    def is_kept(self) -> bool:
        return self._phase in (_Phase.FIRST_STEP, _Phase.TRAINING)

    def obstacle(self) -> str | None:
        if has_compiled_regions(self.prepared) or any(map(compiler.is_compiled_in_place, self.model.modules())):
            return "the model is compiled already"
        if not self.blocks:
            return "the model has no repeated blocks"
        if all(each.has_hooks_inside() for each in self.blocks):
            return "every block has hooks inside it"
        return None

    def apply(self) -> None:
        saved = self.options.get("shapes", ())
        self._shapes: dict[int, list[Shapes]] = {
            place: [tuple(None if each is None else tuple(each) for each in shapes) for shapes in calls]
            for place, calls in enumerate(saved)
        }
        for block in self.blocks:
            wrap_forward(block.module, self.wrapper, self, block)

    def remove(self) -> None:
        for block in self.blocks:
            unwrap_forward(block.module, self.wrapper)
        if self._phase is _Phase.FIRST_STEP:  # A checkpoint's decisions may follow, which get no review.
            self._phase = _Phase.TRAINING

    def decide(self, trials: Trials) -> Decision:
        try:
            return self._try(trials)
        finally:
            self._phase = _Phase.TRAINING
            gc.collect()  # Compiling leaves cycles, which hold tensors of the trial.

    def _try(self, trials: Trials) -> Decision:
        # Trials suspend the script's hooks, so they must not count on the blocks that have some.
        for block in self.blocks:
            block.was_observed = block.has_hooks_inside()
        self._phase = _Phase.NOTING_SHAPES
        trials.run_as_plain(self)
        ranks = self.loop.strategy.process.world.all_gather_object("optimize", self._shapes)
        self.options["shapes"] = [
            list(dict.fromkeys(shapes for rank in ranks for shapes in rank.get(block.place, ())))
            for block in self.blocks
        ]
        if not (count := sum(map(bool, self.options["shapes"]))):
            return Decision(False, "the blocks run without gradients, need their key-value cache, or are recomputed")
        self._phase = _Phase.ON_TRIAL
        self.warm_up(trials)
        decision = trials.compare(self)
        if decision.kept:
            sizes = "" if self.is_dynamic else " for the first batch's shapes"
            decision.reason += f", with {count} of {len(self.blocks)} blocks compiled{sizes}"
        return decision

    def warm_up(self, trials: Trials) -> None:
        """Runs that must come before the one that is checked."""

    def check_graph(self, traced: Forward, compiled: Forward, arguments: Sequence[Any]) -> str | None:
        """For a graph that no trial has seen, as for a new kind of batch or in a resumed run."""
        if self._phase is _Phase.ON_TRIAL:
            return None
        strategy = self.loop.strategy
        margin = margin_for(types_in_use(self.model, strategy))
        return disagreement(traced, compiled, arguments, strategy.process.device, margin)

    def failure(self) -> str | None:
        return self.program.failure if "program" in vars(self) else None

    def after_trials(self) -> None:
        self._phase = _Phase.FIRST_STEP

    def review(self, decision: Decision) -> Decision:
        self._phase = _Phase.TRAINING
        if any(self.loop.strategy.process.world.all_gather_object("optimize", self._differentiates_twice)):
            return Decision(False, "the script differentiates twice, which compiled code cannot do")
        return decision

    def call(self, block: Block, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A forward pass of a block, with gradients on."""
        if self._phase is _Phase.FIRST_STEP:
            return self._watched(forward(*args, **kwargs))
        call = Call(args, kwargs, block.cache_index)
        outputs = NOT_RUN
        if self._phase is _Phase.NOTING_SHAPES:
            if call.is_compilable and not block.was_observed:
                self._shapes.setdefault(block.place, []).append(call.shapes)
        elif self._may_compile(block, call):
            example = self._shapes[block.place][0] if self.is_dynamic else call.shapes
            outputs = self.run(block, innermost_forward(forward), call, example)
        if outputs is not NOT_RUN:
            return call.finish(outputs)
        outputs = forward(*args, **kwargs)  # If the arguments were at fault, this raises the usual error.
        if self.is_kept and self.failure() and not self._has_warned:
            self._has_warned = True
            warn(f"Some steps run without {self.name}, and so more slowly: {self.failure()}.", every_process=True)
        return outputs

    def run(self, block: Block, forward: Forward, call: Call, example: Shapes) -> Any:
        return self.program.run(block, forward, call, example)

    def _may_compile(self, block: Block, call: Call) -> bool:
        known = self._shapes.get(block.place)
        if not known or not call.is_compilable or not (self.is_dynamic or call.shapes in known):
            return False
        is_observed = block.has_hooks_inside() or is_traced_or_transformed() or compiler.has_dispatch_mode()
        # A recomputation must save the same tensors as its forward pass, though the hooks may be gone by then.
        block.was_observed = is_observed or (block.was_observed and compiler.is_in_backward())
        return not block.was_observed

    def _watched(self, outputs: Any) -> Any:
        def note(_: torch.Tensor) -> None:
            self._differentiates_twice |= torch.is_grad_enabled()

        for each in tensors_in(outputs):
            if each.grad_fn is not None:
                each.register_hook(note)
        return outputs
