"""The base class of callbacks, and the events that they are given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader


@dataclass(eq=False)
class BatchEvent:
    """A batch that a prepared loader gives to this rank's loop.

    Args:
        batch: The batch, on its device.
        loader: The prepared loader that it comes from.
        epoch: The loader's epoch, from 0.
        size: The number of samples in the batch.
        samples: How many of them are real. The rest are repeats that pad the end of an epoch.
        is_padding: The whole batch only keeps this rank in step with the others, and counts for nothing.
        is_last: No batch follows in this epoch.
        is_abandoned: True in `on_batch_end` if the loop has let go of the loader, by `break` or by an exception.
    """

    batch: Any
    loader: DataLoader[Any]
    epoch: int
    size: int
    samples: int
    is_padding: bool
    is_last: bool
    is_abandoned: bool = False


@dataclass(frozen=True)
class StepEvent:
    """An optimizer step that has ended.

    Args:
        number: The steps so far, this one and skipped ones included. It continues after `resume`.
    """

    number: int
    _overflows: tuple[object, ...] = field(default=(), repr=False, compare=False)

    @property
    def skipped(self) -> bool:
        """Whether an optimizer left out its update because fp16 gradients overflowed.

        Under fp16, reading this makes the host wait for the device. Nothing waits unless it is read.
        """
        return any(map(bool, self._overflows))


class Callback:
    """Runs your code at the events of a training loop. Override the methods that you need.

    Pass an instance to `Accelerator.add_callback`. It is called on every rank. If it has the methods `state_dict()`
    and `load_state_dict(state)`, the main rank's state is saved in checkpoints.

    Example:
        ```python
        import torch
        from paceline import Accelerator
        from paceline.callbacks import Callback

        class PrintSteps(Callback):
            def on_step_end(self, step):
                print(f"Step {step.number} is done.")

        accelerator = Accelerator()
        model = torch.nn.Linear(2, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        accelerator.add_callback(PrintSteps())
        accelerator.backward(model(torch.ones(2, device=accelerator.device)).sum())
        optimizer.step()
        ```
    """

    def on_batch_start(self, batch: BatchEvent) -> None:
        """A prepared loader, for training or for evaluation, is about to give the loop a batch.

        Args:
            batch: The batch, and what is known about it.
        """

    def on_batch_end(self, batch: BatchEvent) -> None:
        """The loop has asked for the next batch, or has let go of the loader.

        In the second case `batch.is_abandoned` is true. An exception may be ending this rank alone, so do not
        communicate or save then.

        Args:
            batch: The object that `on_batch_start` was given.
        """

    def on_before_backward(self, loss: torch.Tensor) -> None:
        """`accelerator.backward` is about to run.

        Args:
            loss: The loss as the script passed it, before any scaling.
        """

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer is about to update the weights. The gradients are complete, and no longer scaled for fp16.

        Args:
            optimizer: The prepared optimizer. With several, this method is called for each.
        """

    def on_step_end(self, step: StepEvent) -> None:
        """A step is over. This is called once per step, however many batches and optimizers it had.

        Args:
            step: Its number, and whether it was skipped.
        """

    def on_teardown(self) -> None:
        """The script has called `accelerator.end_training()`."""
