"""Finding what a micro-batch's loss is a mean over, so that the batch's loss is the one that a single call gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private.pytree import tree_leaves
from paceline._internal.strategies.pipeline.microbatches import Batch

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
_REFLECTED_DIVISIONS = ("__rdiv__", "__rtruediv__")
_PRODUCTS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__")
_ADDITIONS = ("add", "add_", "__add__", "__iadd__", "sub", "sub_", "__sub__", "__isub__")
_READS = ("item", "__int__", "__float__", "__bool__")
_FLOORS = ("clamp", "clamp_min", "clip", "maximum")
_KEEP_A_DIVISOR = (*_PRODUCTS, "sum", "neg", "__neg__", "to", "float", "view", "reshape", "flatten", "masked_fill")
_NONLINEAR = ("sqrt", "rsqrt", "log", "log10", "log1p", "exp", "pow", "__pow__", "square")
NOT_A_MEAN = (
    "The model's loss is neither a sum over the samples nor a mean over samples or tokens, so a pipeline cannot put it "
    "together from micro-batches. Losses that compare samples with each other, and sums of means over different "
    "things, are such. Write each term as a sum that is then divided by the same count, set num_microbatches=1 in "
    "pp_handler, or train without pp_size."
)


@dataclass(frozen=True, eq=False)
class Mean:
    """A term that is a mean over `count` things. `usual` is near the count of a micro-batch that has any."""

    count: Any
    usual: Any
    is_guess: bool = False


Addends = tuple[torch.Tensor, torch.Tensor]
_SUM, _OTHER = Mean(None, None), Mean(None, None)


class LossTerms(TorchFunctionMode):
    """Watches the end of a forward pass, and notes which means and sums each scalar is made of. It reads no value."""

    def __init__(self, batch: Batch, shifts_labels: bool) -> None:
        super().__init__()
        self._batch, self._shifts_labels = batch, shifts_labels
        self._items = batch.kwargs.get("num_items_in_batch")
        # Keyed by `id`. The tensors are held, so that no other takes theirs.
        self._terms: dict[int, tuple[torch.Tensor, list[Mean]]] = {}
        self._before_floor: dict[int, torch.Tensor] = {}
        self._inverted: dict[int, torch.Tensor] = {}
        self._read_counts: list[float] = []
        self._addends: dict[int, list[Addends]] = {}
        # The Python numbers that a tensor's elements have been divided by. Only a test tells a count from a constant.
        self._divisors = WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        terms, added = None, []
        if name in ("mul", "__mul__") and len(args) == 2 and (quotient := self._as_division(*args)):
            function, name, args = torch.div, "div", quotient
        if name in _DIVISIONS and len(args) == 2 and self._makes_a_mean(*args):
            divisor = args[1]
            terms = [Mean(self._count_behind(*args), divisor + (divisor < 1))]
            args = args[0], divisor + (divisor == 0)  # A micro-batch may be empty where the batch is not.
        elif name in _ADDITIONS and len(args) == 2 and all(map(_is_scalar, args)):
            added = [(args[0].detach().clone(), args[1].detach().clone())]
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and args and not terms:
            self._follow_divisor(name, args, result)
        if name in _READS and self._terms_of(args[0]) == [_SUM] and not args[0].requires_grad:
            self._read_counts.append(result)
        if isinstance(result, torch.Tensor) and args and (terms or not result.ndim or self._collects(result, args)):
            self._terms[id(result)] = result, terms or self._derive(name, args, kwargs)
            earlier = (pair for leaf in tree_leaves(args) for pair in self._addends.get(id(leaf), ()))
            self._addends[id(result)] = list({id(pair): pair for pair in (*earlier, *added)}.values())
            if name == "reciprocal" or (name in _REFLECTED_DIVISIONS and args[1] == 1):
                self._inverted[id(result)] = args[0]
            elif name in _FLOORS and isinstance(args[0], torch.Tensor):
                self._before_floor[id(result)] = args[0]
            elif name in ("to", "float") and id(args[0]) in self._before_floor:
                self._before_floor[id(result)] = self._before_floor[id(args[0])]
        return result

    def looks_like_a_sum(self, loss: torch.Tensor) -> bool:
        terms = self._terms_of(loss)
        return terms == [_SUM] if terms else self._items is not None

    def addends_in(self, loss: torch.Tensor) -> list[Addends]:
        """The two sides of each addition of scalars that has gone into the loss."""
        return self._addends.get(id(loss), [])

    def ends_with_a_sum(self, loss: torch.Tensor) -> bool:
        return self._terms_of(loss) == [_SUM]

    def means_in(self, loss: torch.Tensor) -> list[Mean] | None:
        """At least one, or None if the loss is no linear function of its means."""
        terms, rows = self._terms_of(loss), self._batch.rows
        if means := [each for each in terms if each is not _SUM]:
            return None if _OTHER in terms else means
        if terms and (count := self._divisors.get(loss)):  # As in `(losses / len(losses)).sum()`.
            return [Mean(self._count_behind(loss, count), max(count, 1))]
        # A fused kernel has made it, or the model has returned zero for want of labels.
        return [replace(mean_over_labels(self._batch, self._shifts_labels) or Mean(rows, rows), is_guess=True)]

    def _terms_of(self, value: Any) -> list[Mean]:
        return self._terms.get(id(value), (None, []))[1]

    def _follow_divisor(self, name: str, args: Any, result: torch.Tensor) -> None:
        if name not in ("mean", *_DIVISIONS, *_KEEP_A_DIVISOR) or not isinstance(first := args[0], torch.Tensor):
            return
        operands = args if name in _PRODUCTS else args[:1]
        known = [self._divisors[a] for a in operands if isinstance(a, torch.Tensor) and a in self._divisors]
        number = args[1] if len(args) == 2 and isinstance(args[1], (int, float)) else None
        if name == "mean" and result.ndim and result.numel():
            known.append(first.numel() / result.numel())
        elif first.ndim and number and name in _DIVISIONS + _PRODUCTS:
            known.append(abs(number if name in _DIVISIONS else 1 / number))
        if known:
            self._divisors[result] = math.prod(known)

    def _collects(self, result: torch.Tensor, args: Any) -> bool:
        """Whether the result holds terms, as `torch.stack(losses)` does."""
        known = [each for each in tree_leaves(args) if self._terms_of(each)]
        return bool(known) and result.numel() <= sum(each.numel() for each in known)

    def _makes_a_mean(self, dividend: Any, divisor: Any) -> bool:
        """The sum comes first, or it is yet to come, as in `(losses / mask.sum()).sum()`."""
        if not isinstance(dividend, torch.Tensor) or not self._is_count(divisor):
            return False
        terms = self._terms_of(dividend)
        return (self._terms_of(divisor) if dividend.ndim and not terms else terms) == [_SUM]

    def _count_behind(self, total: torch.Tensor, divisor: Any) -> Any:
        if self._read_counts and not isinstance(divisor, torch.Tensor) and divisor == 1:
            return total.detach().any()  # Python's `max(count, 1)` cannot be watched.
        return self._before_floor.get(id(divisor), divisor)

    def _as_division(self, first: Any, second: Any) -> tuple[Any, Any] | None:
        """The dividend and the count, if this product is a mean that is written `losses * (1 / count)`."""
        pairs = ((one, self._inverted.get(id(other))) for one, other in ((first, second), (second, first)))
        return next((pair for pair in pairs if pair[1] is not None and self._makes_a_mean(*pair)), None)

    def _comes_from_a_sum(self, factor: Any) -> bool:
        if isinstance(factor, float):
            return factor != 1 and any(math.isclose(factor * count, 1) for count in self._read_counts)
        return self._terms_of(factor) == [_SUM]

    def _is_count(self, value: Any) -> bool:
        is_scalar = value.ndim == 0 and not value.requires_grad if isinstance(value, torch.Tensor) else True
        return is_scalar and value is not self._items

    def _derive(self, name: str, args: Any, kwargs: Any) -> list[Mean]:
        inherited = list(dict.fromkeys(term for leaf in tree_leaves(args) for term in self._terms_of(leaf)))
        first, reduction = args[0], kwargs.get("reduction", name)
        if name in _NONLINEAR and any(each is not _SUM for each in inherited):
            return [_OTHER]
        if name in _PRODUCTS and any(isinstance(each, (int, float)) and each == 0 for each in args):
            return []
        if name in _PRODUCTS + _DIVISIONS and sum(bool(self._terms_of(a)) and a.requires_grad for a in args) > 1:
            return [_OTHER]
        if name in _PRODUCTS and inherited == [_SUM] and all(map(self._comes_from_a_sum, args)):
            return [_OTHER]  # As in `total * (2 / count)`, which would pass for a sum.
        if inherited or not isinstance(first, torch.Tensor):
            return inherited
        if reduction == "mean" and name in ("cross_entropy", "nll_loss"):
            return [_over_targets(first, args[1], kwargs)]
        if reduction in ("mean", "batchmean"):
            count = len(first) if reduction == "batchmean" or name == "ctc_loss" else first.numel()
            return [Mean(count, max(count, 1))]
        return [_SUM] * (reduction == "sum")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim


def mean_over_labels(batch: Batch, shifts_labels: bool) -> Mean | None:
    """What transformers' losses over tokens count, if the batch has a label for each token."""
    shifted, labels = (batch.kwargs.get(name) for name in ("shift_labels", "labels"))
    tokens = labels if shifted is None else shifted
    if not isinstance(tokens, torch.Tensor) or tokens.ndim < 2 or tokens.is_floating_point():
        return None
    return Mean((tokens[..., int(shifts_labels and shifted is None) :] != -100).sum(), tokens.numel())


def _over_targets(scores: torch.Tensor, targets: torch.Tensor, options: dict[str, Any]) -> Mean:
    if targets.is_floating_point():  # They are probabilities.
        count = scores.numel() // scores.shape[scores.ndim > 1]
        return Mean(count, count)
    counted, weights = targets != options.get("ignore_index", -100), options.get("weight")
    return Mean((counted if weights is None else weights[targets * counted] * counted).sum(), max(targets.numel(), 1))


def require_proportional(counts: Sequence[Sequence[torch.Tensor]]) -> None:
    """One weight for each micro-batch must serve all its terms. This waits for the device if there are several."""
    if len(counts) > 1 and max(map(len, counts)) > 1:
        if len(set(map(len, counts))) > 1:
            raise UnsupportedError(NOT_A_MEAN)
        table = torch.stack([torch.stack(list(each)) for each in counts])
        shares = table / table.sum(0).clamp(min=1e-30)
        if not torch.allclose(shares, shares[:, :1].expand_as(shares), atol=1e-5):
            raise UnsupportedError(NOT_A_MEAN)
