"""The way of an optimizer's step, from the prepared optimizer to the update of the weights.

Whatever changes a step is a `StepTransform`, and `Stage` lists them all in the order in which they run:

    prepared.step()
      StepControl.step      the loop's part: is this batch the last of the step, and who must hear of it
        REPLICA_SYNC, ENGINE, FUSION, LOSS_SCALING
          optimizer.step()  the script's own optimizer, with its step hooks
            ZERO1, MESHES, EIGHT_BIT_MOMENTS
              the `step` of the optimizer's class

The prepared optimizer holds the outer transforms. The inner ones are needed for a right result, and scripts,
schedulers and the gradient scaler still hold the bare optimizer, so those are installed on the bare optimizer.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch.optim import Optimizer

from paceline._internal.core.torch_private import optimizer as private

Closure = Callable[[], Any]
StateDict = dict[str, Any]
_INSTALLED = "_paceline_transforms"


class Stage(enum.IntEnum):
    """From the outermost to the innermost. An optimizer has at most one transform of each stage."""

    REPLICA_SYNC = enum.auto()  # strategies/replicas.py: averages the gradients that a closure computes.
    ENGINE = enum.auto()  # strategies/deepspeed: the engine steps in place of everything below.
    FUSION = enum.auto()  # optim/fused.py: selects torch's fused kernels.
    LOSS_SCALING = enum.auto()  # precision/grad_scaler.py: unscales fp16 gradients, and skips an overflow.
    ZERO1 = enum.auto()  # optim/zero1: updates this rank's parameters only, and broadcasts them.
    MESHES = enum.auto()  # strategies/fsdp: gives each device mesh parameter groups of its own.
    EIGHT_BIT_MOMENTS = enum.auto()  # precision/fp8/adam.py: an update in place of Adam's own.

    @property
    def is_inner(self) -> bool:
        return self >= Stage.ZERO1


@dataclass(slots=True)
class StepCall:
    """One step on its way through the transforms.

    Attributes:
        optimizer: The bare optimizer.
        peers: The prepared optimizers of the same Accelerator.
        is_scaled: Whether a gradient scaler takes part.
        skips_on_device: Whether the chosen kernels leave out an overflowed step. None if the script chose them.
        bypasses_hooks: Nothing watches this step, so torch's runner of the hooks, which is slow, may be left out.
        skipped: True, as `bool` reads it, if the step was left out because gradients overflowed.
    """

    optimizer: Optimizer
    closure: Closure | None
    peers: Sequence[Any] = ()
    is_scaled: bool = False
    skips_on_device: bool | None = None
    bypasses_hooks: bool = False
    skipped: object = False


Proceed = Callable[[StepCall], Any]


class StepTransform:
    """One change to how an optimizer steps, and to its state dict where that follows.

    Attributes:
        follows_copies: Whether a copy or a pickle of the optimizer has this transform too.
    """

    stage: ClassVar[Stage]
    follows_copies: ClassVar[bool] = True

    def step(self, proceed: Proceed, call: StepCall) -> Any:
        """`proceed(call)` runs the later stages. Return the closure's loss, as an optimizer does."""
        return proceed(call)

    def on_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        return state_dict

    def before_load(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        return state_dict

    def after_load(self, optimizer: Optimizer) -> None:
        """The optimizer has state that this transform has not seen. Also called when the transform is added."""


T = TypeVar("T", bound=StepTransform)


class Transforms(list[StepTransform]):
    """Transforms in the order of their stages."""

    def add(self, optimizer: Optimizer, transform: StepTransform) -> None:
        self[:] = [each for each in self if each.stage != transform.stage]
        self.append(transform)
        self.sort(key=lambda each: each.stage)
        transform.after_load(optimizer)

    def step(self, last: Proceed, call: StepCall) -> Any:
        for transform in self[::-1]:
            last = functools.partial(transform.step, last)
        return last(call)

    def state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        for transform in reversed(self):
            state_dict = transform.on_state_dict(optimizer, state_dict)
        return state_dict

    def load(self, optimizer: Optimizer, load: Callable[[StateDict], None], state_dict: StateDict) -> None:
        for transform in self:
            state_dict = transform.before_load(optimizer, state_dict)
        load(state_dict)
        for transform in reversed(self):
            transform.after_load(optimizer)


def call_optimizer(call: StepCall) -> Any:
    """What follows the outer transforms."""
    optimizer = call.optimizer
    step = private.without_step_hooks(type(optimizer).step) if call.bypasses_hooks else None
    if step is None:
        return optimizer.step() if call.closure is None else optimizer.step(call.closure)
    setattr(optimizer, private.STEP_CALLED, True)
    return step(optimizer)


def install(optimizer: Optimizer, transform: StepTransform) -> None:
    """Add an inner transform to a bare optimizer."""
    installed = vars(optimizer).get(_INSTALLED) or _Installed(optimizer)
    installed.transforms.add(optimizer, transform)


def installed_on(optimizer: Any) -> Transforms:
    """The inner transforms of an optimizer, prepared or bare."""
    installed: _Installed | None = getattr(optimizer, _INSTALLED, None)
    return Transforms() if installed is None else installed.transforms


def find_installed(optimizer: Any, kind: type[T]) -> T | None:
    return next((each for each in installed_on(optimizer) if isinstance(each, kind)), None)


def replaced_step(optimizer: Optimizer) -> Callable[..., Any] | None:
    """The function that the script, or another library, has put in place of `optimizer.step`."""
    step: Callable[..., Any] | None = optimizer.__dict__.get("step")
    if step is None or private.is_schedulers_wrapper(step, optimizer):
        return None
    return step.replaced if isinstance(step, _Installed) else step


class _Installed:
    """Stands in for a bare optimizer's `step` and state-dict methods, also in copies of that optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.transforms = Transforms()
        self.replaced = replaced_step(optimizer)
        setattr(self, private.SCHEDULER_MARK, True)
        vars(optimizer).update(self._methods())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"replaced": None}  # torch does not copy a replaced `step` either.

    def __call__(self, closure: Closure | None = None) -> Any:
        setattr(self.optimizer, private.STEP_CALLED, True)

        def step(optimizer: Optimizer, closure: Closure | None = None) -> Any:
            return self.transforms.step(self._update, StepCall(optimizer, closure))

        # The hooks are to see all gradients and the script's own groups. A replacement runs them itself.
        return (step if self.replaced else private.with_step_hooks(step))(self.optimizer, closure)

    def state_dict(self) -> StateDict:
        return self.transforms.state_dict(self.optimizer, type(self.optimizer).state_dict(self.optimizer))

    def load_state_dict(self, state_dict: StateDict, *args: Any, **kwargs: Any) -> None:
        optimizer, load = self.optimizer, type(self.optimizer).load_state_dict
        self.transforms.load(optimizer, lambda state: load(optimizer, state, *args, **kwargs), state_dict)

    def state_for_copy(self) -> dict[str, Any]:
        return type(self.optimizer).__getstate__(self.optimizer) | self._methods()

    def _update(self, call: StepCall) -> Any:
        step = type(call.optimizer).step
        update = self.replaced or functools.partial(private.without_step_hooks(step) or step, call.optimizer)
        return update() if call.closure is None else update(call.closure)

    def _methods(self) -> dict[str, Any]:
        methods = {"state_dict": self.state_dict, "load_state_dict": self.load_state_dict}
        return {_INSTALLED: self, "step": self, "__getstate__": self.state_for_copy, **methods}
