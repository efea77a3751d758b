"""A loader's epoch and position, and their saved form."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.sampler_state import Order


class LoaderState:
    """Shared by a loader and the copies that `skip_first_batches` makes of it.

    Attributes:
        epoch: The epoch of the next pass, unless `unfinished` was trained on.
        seed: Under `global_batch_size`, the seed of all epochs, once chosen.
        unfinished: The latest pass, until it has given its last batch.
        pending: A loaded state, which the next pass continues.
    """

    def __init__(self, order: Order, epoch: int = 0) -> None:
        self.order = order
        self.epoch = epoch
        self.seed: int | None = None
        self.unfinished: LoaderIteration | None = None
        self.pending: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"unfinished": None}

    def set_epoch(self, epoch: int) -> None:
        if self.pending is not None and self.pending["epoch"] != epoch:
            self.pending = None
        self.epoch, self.unfinished = epoch, None
        self.order.set_epoch(epoch)

    def next_epoch(self) -> int:
        """A pass that was left early counts as an epoch if it was trained on. A peek at a batch does not."""
        chosen = self.order.epoch_set_by_user()
        if chosen is not None:
            return chosen
        return self.epoch + (self.unfinished is not None and self.unfinished.trained)

    def return_to(self, outer: LoaderIteration) -> None:
        """Another pass has come and gone in the middle of this one."""
        self.set_epoch(outer.epoch)
        self.unfinished = outer
        if outer.upcoming is None:
            self.finish(outer)

    def finish(self, current: LoaderIteration) -> None:
        if self.unfinished is current:
            self.epoch, self.unfinished = current.epoch + 1, None
            self.order.note_own_changes()

    def state_dict(self, processes: int, is_open: bool) -> dict[str, Any]:
        if self.pending is not None:
            return dict(self.pending)
        state = {"epoch": self.epoch, "seed": self.seed, "processes": processes, "consumed": 0, "step_start": 0}
        current = self.unfinished
        if current is None or not hasattr(current, "info") or not (is_open or current.trained):
            return state | {"order": self.order.state_dict()}
        info, step = current.info, current.info.step
        if current.is_last:
            return state | {"epoch": current.epoch + 1, "order": self.order.state_dict()}
        return state | {
            "consumed": info.after,
            "step_start": info.after if step is None or step.is_ending else step.first,
            "order": current.order_at_start,
            "random_at_start": current.random_at_start,
            "random_before_read": current.random_before_read,
            "snapshot": current.snapshot and tuple(current.snapshot),
        }

    def load_state_dict(self, state: dict[str, Any], processes: int, position: bool) -> None:
        if not {"epoch", "consumed", "order"} <= state.keys():
            raise SettingError(
                f"This is not the state of a prepared loader: its keys are {', '.join(map(str, state)) or 'none'}. "
                "Pass what a prepared loader's state_dict() returned."
            )
        state = dict(state)
        if state["processes"] != processes:
            # Rounds fall differently now, so a step that was under way starts again.
            state |= {"consumed": state["step_start"], "snapshot": None, "random_before_read": None}
        if not position:
            state |= {"consumed": 0, "step_start": 0, "skipped_before_read": state["consumed"], "snapshot": None}
        self.pending = state
        self.seed = state["seed"]
        self.set_epoch(state["epoch"])
        self.order.load_state_dict(state["order"])
