"""What a run of two samples, together and then each alone, shows about how micro-batches fit together."""

from __future__ import annotations

import math
from collections.abc import Sequence

from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.strategies.pipeline.batch_run import BatchRun

_LARGEST_EPSILON = 1e-5  # As in `count + eps`.
_SMALLEST_TERM = 5e-4  # One that should be zero, as a divergence between equal models, is all rounding.
MIXES_SAMPLES = (
    "A pipeline cuts a batch along the first dimension of its tensors, and this model's result for one row depends on "
    "the other rows. If its inputs have the time first, pass them with the samples first, and transpose them in "
    "forward. Otherwise set num_microbatches=1 in pp_handler, or train without pp_size."
)


def doubled_dim(pair: Sequence[int], single: Sequence[int]) -> int | None:
    changed = [dim for dim, (a, b) in enumerate(zip(pair, single, strict=False)) if a != b]
    is_batched = len(pair) == len(single) and len(changed) == 1
    return changed[0] if is_batched and pair[changed[0]] == 2 * single[changed[0]] else None


def mixes_samples(run: BatchRun, tolerance: float) -> bool:
    """By the last block's result, since an untrained model's loss is much the same whatever goes in."""
    pair, first, last = (None if each.hidden is None else local_tensor(each.hidden) for each in run.results)
    if pair is None or first is None or last is None or first.shape != last.shape or not first.numel():
        return False
    if (dim := doubled_dim(pair.shape, first.shape)) is None:
        return False
    together, apart = pair.float().sum(dim), first.float().sum(dim) + last.float().sum(dim)
    # Rounding may send a few tokens to other experts, which the median overlooks.
    return bool((together - apart).abs().median() > tolerance * together.abs().mean())


def has_a_mean_for_each_sample(run: BatchRun) -> bool:
    pair, first, last = (len(each.counts) for each in run.results)
    return pair == first + last > 0


def judge_loss(run: BatchRun, guess: bool, tolerance: float) -> bool | None:
    """Whether the loss of two samples is the sum of theirs, or their mean, or neither."""
    together, *apart = (float(each.loss) for each in run.results)
    counts = [1.0, 1.0] if has_a_mean_for_each_sample(run) else run.counts()[1:].tolist()
    if not all(each.counts for each in run.results) and not all(each and math.isfinite(each) for each in apart):
        return None  # Beside an empty sample, any loss would pass for a sum.
    if not math.isfinite(together) or not sum(counts):
        return guess
    if not _terms_fit_together(run, counts, tolerance):
        return None
    fits = {
        True: math.isclose(together, sum(apart), rel_tol=tolerance),
        False: math.isclose(together, _mean(apart, counts), rel_tol=tolerance) and _count_is_known(run),
    }
    return guess if fits[guess] else not guess if fits[not guess] else None


def _mean(values: Sequence[float], counts: Sequence[float]) -> float:
    return sum(value * count for value, count in zip(values, counts, strict=True) if count) / sum(counts)


def _count_is_known(run: BatchRun) -> bool:
    """An untrained model's samples have much the same loss, so a mean would fit with any count."""
    if not run.results[0].ends_with_a_sum:
        return True
    pair, first, last = run.counts().tolist()
    return not run.results[0].is_guess and math.isclose(pair, first + last, rel_tol=1e-4)


def _terms_fit_together(run: BatchRun, counts: Sequence[float], tolerance: float) -> bool:
    """Whether only sums are added to sums, and means to means. A small term does not show in the whole loss."""

    def kinds(together: float, *apart: float) -> set[str]:
        slack = tolerance * max(abs(each) for each in (together, *apart) if not math.isnan(each))
        errors = {"sum": abs(together - sum(apart)), "mean": abs(together - _mean(apart, counts))}
        close = {kind for kind, error in errors.items() if not error > slack}
        return close or {kind for kind, error in errors.items() if error < tolerance * _SMALLEST_TERM}

    def fit(left: list[float], right: list[float]) -> bool:
        if not (math.isfinite(left[0]) and math.isfinite(right[0])):
            return True
        is_epsilon = any(len(set(side)) == 1 and abs(side[0]) <= _LARGEST_EPSILON for side in (left, right))
        return is_epsilon or bool(kinds(*left) & kinds(*right))

    if len({len(each.addends) for each in run.results}) > 1:
        return True
    additions = zip(*(each.addends for each in run.results), strict=True)
    return all(fit(*([float(value) for value in side] for side in zip(*each, strict=True))) for each in additions)
