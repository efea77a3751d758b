"""What a run of two samples, together and then each alone, shows about how micro-batches fit together."""

from __future__ import annotations

import math
from collections.abc import Sequence

from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.strategies.pipeline.batch_run import BatchRun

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
    if _adds_a_sum_to_a_mean(run, tolerance):
        return None
    mean = sum(loss * count for loss, count in zip(apart, counts, strict=True) if count) / sum(counts)
    fits = {
        is_sum: math.isclose(together, value, rel_tol=tolerance)
        for is_sum, value in ((True, sum(apart)), (False, mean))
    }
    return guess if fits[guess] else not guess if fits[not guess] else None


def _adds_a_sum_to_a_mean(run: BatchRun, tolerance: float) -> bool:
    """A small term does not show in the whole loss, so each is judged by itself."""

    def is_sum(together: float, first: float, last: float) -> bool | None:
        slack = tolerance * abs(together)
        adds = abs(together - first - last) <= slack
        averages = min(first, last) - slack <= together <= max(first, last) + slack
        return None if adds == averages else adds

    if len({len(each.addends) for each in run.results}) > 1:
        return False
    additions = zip(*(each.addends for each in run.results), strict=True)
    return any({is_sum(*map(float, side)) for side in zip(*each, strict=True)} == {True, False} for each in additions)
