"""What Trainer's Accelerator does differently under `global_batch_size`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch.utils.data import DataLoader
from transformers.data.data_collator import DataCollatorForLanguageModeling

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.accelerator.state import GradientState
from paceline._internal.core.errors import UsageError
from paceline._internal.core.settings import Resolved
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.loop.loss_weighting import Weight
from paceline._internal.loop.step_policy import StepPolicy
from paceline._internal.loop.usage_warnings import calling_library
from paceline._internal.runtime import process, rng
from paceline._internal.runtime.distributed import collectives
from paceline._internal.runtime.distributed.group import Group


class TrainerAccelerator(Accelerator):
    """Supplies what a loop of one's own would pass, and Trainer does not.

    Attributes:
        builds_training_loader: `get_train_dataloader` is running. Any other loader is for evaluation.
    """

    builds_training_loader = False
    _arguments: Any
    _weight: Weight | None = None
    _backward_calls = 0

    @classmethod
    def adopt(cls, accelerator: Any, args: Any) -> None:
        """Trainer has built the Accelerator, and holds some of its methods already."""
        accelerator.__class__, accelerator.gradient_state.__class__ = cls, _LoaderDecides
        accelerator._arguments = args
        accelerator._loop.usage.warnings.mute("idle evaluation")  # Only a look at the training loader can cause it.

    @property
    def setting(self) -> Resolved[Any]:
        return self._loop.global_batch_size

    @property
    def policy(self) -> StepPolicy:
        return self._loop.policy

    @property
    def data_group(self) -> Group:
        return self._strategy.data_group

    @property
    def training_iteration(self) -> LoaderIteration:
        return cast(LoaderIteration, self._loop.policy.training_iteration())

    @contextmanager
    def weighing(self, weight: Weight) -> Iterator[None]:
        """Surrounds one batch's `training_step`."""
        self._weight, self._backward_calls = weight, 0
        try:
            yield
        finally:
            self._weight = None
        if not self._backward_calls:
            raise UsageError(
                f"With {self.setting}, training_step must call self.accelerator.backward(loss) for every batch, "
                "which weighs its loss against those of the other batches."
            )

    def backward(self, loss: torch.Tensor, *, weight: Weight | None = None, **kwargs: Any) -> None:
        if self._weight is None:
            raise own_loop_error(self.setting)
        self._backward_calls += 1
        super().backward(loss, weight=self._weight if weight is None else weight, **kwargs)

    def gather(self, tensor: Any, *, with_grad: bool = False) -> Any:
        """TRL gathers a batch's statistics with this, for its log. Those of a padding batch are left out."""
        current = self._announce_collective()
        if with_grad or current is None or not current.info.round_has_padding or calling_library() != "trl":
            return super().gather(tensor, with_grad=with_grad)
        return collectives.gather(self._strategy.process.world, tensor, contribute=not current.info.is_padding)

    def _prepare_loader(self, loader: DataLoader[Any], device_placement: bool | None, **options: Any) -> PreparedLoader:
        if isinstance(loader, PreparedLoader):
            return super()._prepare_loader(loader, device_placement, **options)
        self.even_batches = True  # Those who turn it off want no sample repeated, and none is.
        options["evaluation_mode"] = not self.builds_training_loader
        prepared = super()._prepare_loader(loader, device_placement, **options)
        # Trainer prepares a loader for each evaluation, so the seed must not depend on how many came before.
        seed = self._arguments.seed if self._arguments.data_seed is None else self._arguments.data_seed
        prepared.choose_seed = functools.partial(_main_ranks, seed)
        masker = getattr(loader.collate_fn, "data_collator", loader.collate_fn)  # Trainer may have wrapped it.
        if isinstance(masker, DataCollatorForLanguageModeling) and getattr(masker, "seed", None) is not None:
            prepared.collate_fn = _MasksByPosition(loader.collate_fn, masker)
        return prepared

    def _require_trainable_loader(self, new: list[PreparedLoader]) -> None:
        """`training_loader` checks the one that is trained on."""


def own_loop_error(setting: Resolved[Any]) -> UsageError:
    return UsageError(
        f"With {setting}, Trainer's own loop must fetch each batch with get_batch_samples and pass it to "
        "training_step, and this one trains in another way. Use Trainer's loop, or an Accelerator of your own."
    )


class _LoaderDecides(GradientState):
    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        """Trainer takes each step for one batch, so it always asks for true."""


class _MasksByPosition:
    """A collator with a `seed` draws from one generator, so a batch's masks would depend on which rank has it."""

    def __init__(self, collate: Callable[[Any], Any], masker: Any) -> None:
        self._collate, self._masker = collate, masker

    def __call__(self, samples: Any) -> Any:
        masker, seed = self._masker, self._masker.seed
        # The loader has seeded the global generators by the batch's position.
        rng.reseed(rng.derive_seed(seed, int(torch.randint(2**62, ()))))
        masker.seed = masker.generator = None
        try:
            return self._collate(samples)
        finally:
            masker.seed = seed


def _main_ranks(seed: int) -> int:
    return process.current().world.broadcast_object(seed)
