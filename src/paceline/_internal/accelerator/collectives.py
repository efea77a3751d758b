"""Collective operations, and evaluation that counts every sample once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.errors import SettingError
from paceline._internal.core.nested import recursively_apply
from paceline._internal.data.batch_info import BatchInfo
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.metrics import MetricGathering
from paceline._internal.data.metrics_mean import mean_over
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.loop.usage_warnings import calling_library
from paceline._internal.runtime.distributed import collectives
from paceline._internal.runtime.distributed.differentiable_gather import gather_with_grad

F = TypeVar("F", bound=Callable[..., Any])


def _timed_as_wait(method: F) -> F:
    """Otherwise a rank that waits here for a slow one would seem as slow itself."""

    @functools.wraps(method)
    def timed(self: Collectives, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._strategy.process.world.size == 1 or "_throughput" not in vars(self):
            return method(self, *args, **kwargs)
        return vars(self)["_throughput"].meter.time_collective(lambda: method(self, *args, **kwargs))

    return cast(F, timed)


class Collectives(AcceleratorBase):
    _trigger_is_set = False

    @_timed_as_wait
    def gather(self, tensor: Any, *, with_grad: bool = False) -> Any:
        """Join every rank's tensors along the first dimension, which may differ in length. Repeats are kept.

        Args:
            tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
            with_grad: For a loss over all ranks' samples, such as a contrastive one. Gradients flow back to the rank
                that each row came from, and repeats are left out, so the model gets the gradient that one process
                would get from the joined batch. Every rank must use the result in its loss.
        """
        current = self._announce_collective()
        if with_grad:
            return self._gather_with_grad(tensor, current)
        is_optional_padding = current is not None and current.info.is_optional_padding
        self._warn_of_padding("gather", current)
        return collectives.gather(self._strategy.process.world, tensor, _mark(current), not is_optional_padding)

    @_timed_as_wait
    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Join every rank's results for the current batch, without the repeats that pad an epoch's end.

        Tensors, arrays and lists are joined in the dataset's order, inside any nesting of dicts and tuples. Any other
        value gives a list with one item per rank.

        Args:
            input_data: The results of this rank's batch.
            use_gather_object: Take every list, tuple and tensor for one item per sample, even a list of tensors.
        """
        current = self._announce_collective()
        gathering = MetricGathering(
            self._strategy.data_group,
            current.info if current else None,
            current.loader.batch_source.sharder.batch_size if current else None,
            use_gather_object,
        )
        result = gathering.gather(input_data, _mark(current))
        warnings, finished = self._loop.usage.warnings, self._loop.finished_iteration
        if gathering.untrimmed:
            self._warn_of_repeats(gathering.untrimmed[0])
        is_late = finished is not None and finished.had_repeats and finished.samples in gathering.lengths
        if current is None and is_late and calling_library() is None:
            warnings.once(
                "late metric",
                "gather_for_metrics was called after the loop, so the result includes the repeats that padded the "
                "loader's last batches. Call it inside the loop, once per batch.",
                every_process=True,
            )
        return result

    def mean_over(self, loader: DataLoader[Any], function: Callable[[Any], Any]) -> Any:
        """The exact mean of `function(batch)` over a prepared loader, the same on every rank.

        Args:
            loader: A loader that `prepare` returned.
            function: Returns the batch's mean, as a number, a tensor or a dict of them, which counts by the batch's
                number of samples. For a mean over tokens, it returns `(mean, weight)`. It runs without gradients, and
                never sees a batch that mixes real and repeated samples.

        Example:
            ```python
            import torch
            from paceline import Accelerator

            accelerator = Accelerator()
            loader = accelerator.prepare(torch.utils.data.DataLoader(torch.arange(5.0), batch_size=2))
            assert accelerator.mean_over(loader, torch.mean) == 2
            ```
        """
        if not isinstance(loader, PreparedLoader):
            raise SettingError("mean_over needs a prepared loader. Pass what prepare() returned.")
        with torch.no_grad():
            return mean_over(loader, function, self._strategy.data_group)

    @_timed_as_wait
    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Reduce each tensor over the ranks, and return the result on all of them.

        Args:
            tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
            reduction: `"sum"`, `"mean"`, `"max"` or `"min"`. `"none"` reduces nothing.
            scale: A factor for the result.
        """
        self._warn_of_padding("reduce", self._announce_collective())
        return collectives.reduce(self._strategy.process.world, tensor, reduction, scale)

    @_timed_as_wait
    def broadcast(self, tensor: Any, from_process: int = 0) -> Any:
        """Overwrite each tensor, in place, with that of one rank.

        Args:
            tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
            from_process: The rank whose values all get.
        """
        self._announce_collective()
        return collectives.broadcast(self._strategy.process.world, tensor, from_process)

    @_timed_as_wait
    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        """Pad each tensor to the greatest length that any rank has.

        Args:
            tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
            dim: The dimension to pad.
            pad_index: The value to pad with.
            pad_first: Whether to pad at the start instead of the end.
        """
        batch = _mark(self._announce_collective())
        world = self._strategy.process.world
        return collectives.pad_across_processes(world, tensor, dim, pad_index, pad_first, batch)

    @property
    def flag_tensor(self) -> torch.Tensor | None:
        """1 after `set_trigger`, 0 after `check_trigger`, and None before either."""
        return torch.tensor(int(self._trigger_is_set), device=self.device) if "_trigger_is_set" in vars(self) else None

    @flag_tensor.setter
    def flag_tensor(self, flag: torch.Tensor | None) -> None:
        self._trigger_is_set = bool(flag)

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every rank, for instance to stop early together."""
        self._trigger_is_set = True

    @_timed_as_wait
    def check_trigger(self) -> bool:
        """Whether any rank has called `set_trigger` since the last check. Every rank must call this."""
        self._announce_collective()
        is_set, self._trigger_is_set = self._trigger_is_set, False
        return self._strategy.process.world.any(is_set)

    def _announce_collective(self) -> LoaderIteration | None:
        # Another Accelerator's loader counts too: a Trainer's loader is often evaluated with the script's own.
        current = self._loop.policy.latest_iteration() or active_iterations.latest_sharded()
        if current is not None:
            current.needs_everyone()
        return current

    def _gather_with_grad(self, data: Any, current: LoaderIteration | None) -> Any:
        info = None if current is None or _is_fetched_ahead(current) else current.info
        if info is not None:
            self._warn_of_other_gradient(info)
            data = recursively_apply(self._without_repeats, data, info)
        has_loss = info is None or not info.is_padding
        return gather_with_grad(self._strategy.data_group, data, _mark(current), has_loss)

    def _without_repeats(self, tensor: torch.Tensor, info: BatchInfo) -> torch.Tensor:
        if info.real == info.size:
            return tensor
        if not info.real or tensor.shape[:1] == (info.size,):
            return (tensor if tensor.ndim else tensor[None])[: info.real]
        self._loop.usage.warnings.once(
            "untrimmed gradient",
            f"gather(with_grad=True) got a tensor of shape {tuple(tensor.shape)} for {info.size} samples, so it cannot "
            "leave out the repeats that pad this batch. Give each tensor one row per sample, or use drop_last=True.",
            every_process=True,
        )
        return tensor

    def _warn_of_other_gradient(self, info: BatchInfo) -> None:
        loop = self._loop
        if not torch.is_grad_enabled():
            return
        if info.step is not None and info.step.rounds > 1:
            loop.usage.warnings.once(
                "gather in rounds",
                f"With {loop.global_batch_size}, each rank has {info.step.rounds} batches in a step, and "
                "gather(with_grad=True) joins one of each rank. So the result depends on the number of ranks, unless "
                "the loader's batch size times that number stays the same. Make that product the global batch size.",
            )
        elif info.step is None and info.round_has_padding and not loop.policy.scales_provisionally:
            loop.usage.warnings.once(
                "gather with padding",
                "Some ranks have only a padding batch, so a loss on gather(with_grad=True) counts for less in this "
                "step than on one process. Leave even_batches on, or pass backward(loss, weight=1).",
            )

    def _warn_of_repeats(self, path: str) -> None:
        """Of what libraries gather, Trainer's predictions reach the user. The rest are statistics for a log."""
        library, warnings = calling_library(), self._loop.usage.warnings
        if library is None:
            warnings.once(
                "untrimmed metric",
                f"In gather_for_metrics, {path} does not have one entry per sample, so it still "
                "counts the repeats that pad this batch. Use accelerator.mean_over(loader, ...) for an exact mean.",
            )
        elif library == "transformers":
            warnings.once(
                "untrimmed prediction",
                "Some of the model's outputs or labels do not have one row per sample, so Trainer's predictions "
                "include the repeats that pad the last batch. Launch with --global_batch_size, which repeats no "
                "sample, or evaluate on one process.",
            )

    def _warn_of_padding(self, operation: str, current: LoaderIteration | None) -> None:
        if current is None or not current.info.round_has_padding:
            return
        if not (operation == "gather" and current.info.padding_on_demand) and calling_library() is None:
            self._loop.usage.warnings.once(
                "padding batch in a collective",
                f"{operation} includes every rank, and in this batch some have only a padding batch. If the value "
                "describes the batch, use gather_for_metrics, or test accelerator.is_filler.",
            )


def _is_fetched_ahead(current: LoaderIteration) -> bool:
    """Whether the loop is working on an earlier batch than this one. Only an epoch's last batch has repeats."""
    owner = getattr(current.loader, "owner", None)
    return isinstance(owner, StepCoordinator) and owner.fetches_whole_steps and not owner.sync_gradients


def _mark(current: LoaderIteration | None) -> collectives.BatchMark | None:
    return None if current is None or current.joined else collectives.BatchMark(current.loader.number, current.batches)
