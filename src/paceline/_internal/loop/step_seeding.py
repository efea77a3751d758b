"""Seeding what a script draws after a batch's first backward pass, under `global_batch_size`.

Calls of `backward` and `optimizer.step` cut the rest of the batch into intervals. What is drawn in one is either for
the step, such as noise for gradients or weights, and must be equal on all ranks. Or it is for a further loss, such as a
GAN's latent vectors, and should differ from batch to batch. Which it is shows only afterwards, so every interval starts
as the step's, and becomes the batch's once it has twice drawn for a backward pass and left the weights alone. All ranks
learn that on a step's last batch, so they switch at the same step, however many they are.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch

from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.data.batch_info import BatchInfo
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.loop.prepared import Prepared
from paceline._internal.runtime import rng
from paceline._internal.runtime.process import Warnings

Purpose = Literal["unsure", "batch", "step"]
_Norms = dict[tuple[int, bool], torch.Tensor]


class StepSeeding:
    """Reseeds the global generators at the start of each interval.

    Attributes:
        purposes: For the intervals that have drawn before a backward pass, what their numbers are for.
    """

    def __init__(self, prepared: Prepared, device: torch.device, warnings: Warnings) -> None:
        self.purposes: dict[str, Purpose] = {}
        self._prepared, self._device, self._warnings = prepared, device, warnings
        self._info: BatchInfo | None = None
        self._backwards = self._steps = self._step_seed = 0
        self._watched: tuple[str, int] | None = None  # The interval under way and its seed, if it may teach something.
        self._norms: _Norms = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_info": None, "_watched": None, "_norms": {}}

    def load(self, purposes: Mapping[str, Purpose]) -> None:
        self.purposes, self._watched = dict(purposes), None

    def before_backward(self, current: LoaderIteration) -> None:
        self._end_interval(feeds_backward=current.info is self._info)

    def after_backward(self, current: LoaderIteration) -> None:
        self._follow(current)
        self._backwards += 1
        self._begin_interval(current)

    def before_step(self, current: LoaderIteration) -> None:
        """The optimizer, its hooks and the callbacks around it draw for the step."""
        self._end_interval(feeds_backward=False)
        self._follow(current)
        self._seed_for_step("update")

    def after_step(self, current: LoaderIteration) -> None:
        """`optimizer.step()` has returned, whether or not it has acted."""
        self._follow(current)
        self._steps += 1
        self._begin_interval(current)

    def batch_ends(self, current: LoaderIteration) -> None:
        """Callbacks may follow."""
        if current.info is self._info:
            self._end_interval(feeds_backward=False)
            if self.purposes.get(self._interval) == "batch":
                self._seed_for_step("end")

    @property
    def _interval(self) -> str:
        return f"{self._backwards} backward, {self._steps} step"

    def _follow(self, current: LoaderIteration) -> None:
        if current.info is not self._info:
            assert current.seed is not None and current.info.step is not None
            self._info, self._backwards, self._steps = current.info, 0, 0
            self._step_seed = rng.derive_seed(current.seed, "step", current.info.step.first)

    def _seed_for_step(self, *parts: int | str) -> int:
        seed = rng.derive_seed(self._step_seed, self._interval, *parts)
        rng.reseed(seed, self._device)
        return seed

    def _begin_interval(self, current: LoaderIteration) -> None:
        interval, step = self._interval, current.info.step
        purpose = self.purposes.get(interval)
        seed = self._seed_for_step(current.info.position) if purpose == "batch" else self._seed_for_step()
        has_several_batches = current.loader.batch_source.sharder.batches_per_step != 1
        if purpose in (None, "unsure") and step is not None and step.is_ending and has_several_batches:
            self._watched = interval, seed
            self._norms = self._take_norms() if purpose else {}

    def _end_interval(self, feeds_backward: bool) -> None:
        if self._watched is None:
            return
        (interval, seed), self._watched = self._watched, None
        is_unsure = interval in self.purposes
        if not (feeds_backward or is_unsure) or not rng.has_drawn_since(seed, self._device):
            return
        if not is_unsure:
            self.purposes[interval] = "unsure"
        elif not feeds_backward:
            self.purposes[interval] = "step"
        elif _are_untouched(self._norms, self._take_norms()):
            self.purposes[interval] = "batch"
        else:
            self.purposes[interval] = "step"
            self._warnings.once(
                "draws between backward calls",
                "Between two backward calls for one batch, the script draws random numbers and also changes weights or "
                "gradients. To keep the replicas equal, global_batch_size gives all batches of a step the same numbers "
                "there. If any of them are for the loss, draw those before the batch's first backward call.",
            )

    def _take_norms(self) -> _Norms:
        tensors = {
            (id(parameter), tensor is parameter): local_tensor(tensor.detach())
            for parameter in self._prepared.parameters(frozen_too=True)
            for tensor in (parameter, parameter.grad)
            if tensor is not None and tensor.is_floating_point() and not (tensor.is_sparse or tensor.is_meta)
        }
        return {key: each.float().norm().to(self._device) for key, each in tensors.items()}


def _are_untouched(before: _Norms, after: _Norms) -> bool:
    """Zeroing a gradient does not count. This waits for the device, once in a run for each interval."""
    verdicts = [
        (after[key] == 0) | after[key].isclose(norm, rtol=0, atol=0, equal_nan=True)
        for key, norm in before.items()
        if key in after
    ]
    return not verdicts or bool(torch.stack(verdicts).all())
