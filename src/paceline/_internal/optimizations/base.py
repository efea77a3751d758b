"""The interface of an optimisation."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from paceline._internal.core.forward_wrappers import ForwardWrapper
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.strategies.state.model_tensors import bare

if TYPE_CHECKING:
    from paceline._internal.optimizations.trial.comparison import Trials


@dataclass
class Decision:
    """Whether an optimisation is kept.

    Attributes:
        reason: Why it was dropped, or what it gains.
        speedup: The time without it, over the time with it.
        saved_bytes: How much less memory a step takes with it.
        difference: How far its gradients were from the plain ones, as a part of their norm.
    """

    kept: bool
    reason: str
    speedup: float | None = None
    saved_bytes: int | None = None
    difference: float | None = None


@dataclass
class Optimization:
    """One way to make one model's step faster or smaller.

    Every rank calls these methods in the same order, and only `decide` and `review` may communicate.

    Attributes:
        prepared: The model as the script has it, perhaps in a wrapper such as DDP.
        options: What `decide` has chosen beyond yes or no, as plain values. A checkpoint gives them back to `apply`.
    """

    name: ClassVar[str]
    needs_trials: ClassVar[bool] = True
    # It changes no result, so a resumed run decides again, for its own device and batches.
    is_exact: ClassVar[bool] = False

    prepared: nn.Module
    loop: StepCoordinator
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> nn.Module:
        return bare(self.prepared)

    def obstacle(self) -> str | None:
        """Why it is not worth trying, or cannot work, with this model, device or strategy."""
        return None

    def apply(self) -> None:
        """Put it into effect. Trials alternate between this and `remove`, so both are quick and can be repeated."""
        raise NotImplementedError

    def remove(self) -> None:
        raise NotImplementedError

    def decide(self, trials: Trials) -> Decision:
        """Try it on the first batch. It is applied afterwards if the decision says so."""
        return trials.compare(self)

    def failure(self) -> str | None:
        """Why it has fallen back to the plain path on this rank, if it has."""
        return None

    def after_trials(self) -> None:
        """It is kept, and the next forward pass is the script's own."""

    def review(self, decision: Decision) -> Decision:
        """The final decision, once the script's own first step has shown what it does with the model."""
        return decision


class OptimizationWrapper(ForwardWrapper):
    """A copy or a pickle of the model is left without these wrappers."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)
