"""Whether two results differ by more than rounding."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import nn

from paceline._internal.optimizations.trial.runs import Samples
from paceline._internal.strategies.base import Strategy

# Outputs and gradients.
Result = tuple[Samples, Samples]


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
# A model that magnifies rounding may be this many times as far off as rounding its inputs otherwise puts it.
_ROUNDING_FACTOR = 3
# That can allow any direction, so the gradients' size must still agree to within this factor.
_SIZE_FACTOR = 1.5


def types_in_use(model: nn.Module, strategy: Strategy) -> set[torch.dtype | None]:
    """fp16 stands for TF32, which has as many bits of mantissa. cuDNN's convolutions use TF32 unless told not to."""
    device = strategy.process.device.type
    dtypes = {strategy.precision.dtype, *(each.dtype for each in model.parameters())}
    if torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    if device == "cuda" and torch.cuda.is_tf32_supported():
        convolves = any(isinstance(each, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) for each in model.modules())
        if convolves or torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)
    return dtypes


def unit_of_rounding(dtypes: set[torch.dtype | None]) -> float:
    """Sums of fp32 values gather several roundings. Those of 16-bit values are made in fp32, and rounded once."""
    kinds = (each for each in dtypes if each is not None and each.is_floating_point)
    units = [torch.finfo(each).eps * (8 if each.itemsize >= 4 else 1) for each in kinds]
    return min(max(units, default=0.0), torch.finfo(torch.bfloat16).eps)


def margin_for(dtypes: set[torch.dtype | None]) -> Margin:
    is_reduced = any(each is not None and each.is_floating_point and each.itemsize < 4 for each in dtypes)
    return REDUCED_PRECISION if is_reduced else FULL_PRECISION


def distance(plain: Samples, other: Samples) -> float:
    gaps, norms = _gaps_and_norms(plain, other)
    return _ratio(math.hypot(*gaps.values()), math.hypot(*norms.values()))


def disagreement(plain: Result, other: Result, margin: Margin, rounded: Result | None = None) -> str | None:
    """`rounded` is the plain path's result for inputs that were rounded otherwise. It can widen the margin."""
    if rounded is None or not all(math.isfinite(distance(*pair)) for pair in zip(plain, rounded, strict=True)):
        rounded = plain
    for what, first, second, third, stated in zip(("outputs", "gradients"), plain, other, rounded, margin, strict=True):
        if (found := distance(first, second)) > (allowed := max(stated, _ROUNDING_FACTOR * distance(first, third))):
            return f"its {what} differ by {found:.1e} of their norm, where {allowed:.1e} is allowed"
    (gaps, norms), (noise, _) = (_gaps_and_norms(plain[1], each[1]) for each in (other, rounded))
    size, other_size = (math.hypot(*_gaps_and_norms(each[1], {})[1].values()) for each in (plain, other))
    if max(size, other_size) > _SIZE_FACTOR * min(size, other_size):
        return f"its gradients are {_ratio(other_size, size):.2g} times as large"
    least = _NOTICEABLE_PART * size / math.sqrt(len(norms) or 1)
    for name, gap in gaps.items():
        found = _ratio(gap, max(norms[name], least))
        if found > _ONE_WEIGHT_FACTOR * margin.gradients and gap > _ROUNDING_FACTOR * noise.get(name, 0.0):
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
