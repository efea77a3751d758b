"""Whether two results differ by more than rounding."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from paceline._internal.optimizations.trial.runs import Samples


class Margin(NamedTuple):
    """The distance allowed, as a part of the plain result's norm. docs/optimize.md states these."""

    outputs: float
    gradients: float


# Rounding can flip a ReLU or a router's choice, which moves gradients far more than it moves the loss.
FULL_PRECISION = Margin(outputs=1e-4, gradients=2e-2)
REDUCED_PRECISION = Margin(outputs=2e-2, gradients=2e-1)
# One weight's gradient may be this many times further off, unless it is too small a part of the whole to tell.
_ONE_WEIGHT_FACTOR = 4
_NOTICEABLE_PART = 1e-2


def margin_for(dtypes: set[torch.dtype | None]) -> Margin:
    is_reduced = any(each is not None and each.is_floating_point and each.itemsize < 4 for each in dtypes)
    return REDUCED_PRECISION if is_reduced else FULL_PRECISION


def distance(plain: Samples, other: Samples) -> float:
    gaps, norms = _gaps_and_norms(plain, other)
    return _ratio(math.hypot(*gaps.values()), math.hypot(*norms.values()))


def disagreement(plain: tuple[Samples, Samples], other: tuple[Samples, Samples], margin: Margin) -> str | None:
    """Each pair holds outputs and gradients."""
    for what, first, second, allowed in zip(("outputs", "gradients"), plain, other, margin, strict=True):
        if (found := distance(first, second)) > allowed:
            return f"its {what} differ by {found:.1e} of their norm, where {allowed:.0e} is allowed"
    gaps, norms = _gaps_and_norms(plain[1], other[1])
    least = _NOTICEABLE_PART * math.hypot(*norms.values()) / math.sqrt(len(norms) or 1)
    for name, gap in gaps.items():
        if (found := _ratio(gap, max(norms[name], least))) > _ONE_WEIGHT_FACTOR * margin.gradients:
            return f"the gradient of {name} differs by {found:.1e} of its norm"
    return None


def is_finite(samples: Samples) -> bool:
    return all(bool(each.isfinite().all()) for each in samples.values())


def _gaps_and_norms(plain: Samples, other: Samples) -> tuple[dict[str, float], dict[str, float]]:
    gaps, norms = {}, {}
    for name in plain | other:
        first, second = plain.get(name, torch.zeros(())), other.get(name, torch.zeros(()))
        # Masked logits are infinite in both, and the loss of a batch without labels is NaN in both.
        is_comparable = name not in plain or name not in other or first.shape == second.shape
        if is_comparable and bool((first.isfinite() == second.isfinite()).all()):
            first, second = (each.nan_to_num(0.0, 0.0, 0.0) for each in (first, second))
            gaps[name], norms[name] = float((first - second).norm()), float(first.norm())
        else:
            gaps[name], norms[name] = math.inf, 0.0
    return gaps, norms


def _ratio(gap: float, norm: float) -> float:
    return gap / norm if norm else math.inf if gap else 0.0
