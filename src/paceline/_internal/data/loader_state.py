"""A loader's epoch and position. This is the only module that writes their saved form."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.sampler_state import Order
from paceline._internal.runtime import process

Saved = dict[str, Any]


class LoaderState:
    """Shared by a loader and the copies that `skip_first_batches` makes of it.

    Attributes:
        epoch: The epoch of the next iteration, unless `unfinished` counts as one.
        seed: Under `global_batch_size`, the seed of all epochs, once chosen.
        unfinished: The latest iteration, until it has given its last batch.
        pending: A loaded state, which the next iteration continues.
        is_trained: An optimizer has stepped during an iteration, so the loader is not one for evaluation.
        is_epoch_given: The script has set the epoch since the latest iteration began.
    """

    is_trained = False
    is_epoch_given = False

    def __init__(self, order: Order) -> None:
        self.order = order
        self.epoch = 0
        self.seed: int | None = None
        self.unfinished: LoaderIteration | None = None
        self.pending: Saved | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"unfinished": None}

    def set_epoch(self, epoch: int) -> None:
        if self.pending is not None and self.pending["epoch"] != epoch:
            self.pending = None
        self.epoch, self.unfinished = epoch, None
        self.order.set_epoch(epoch)

    def next_epoch(self) -> int:
        """An iteration that was left early counts as an epoch. A peek at a batch does not."""
        chosen = self.order.epoch_set_by_user()
        if chosen is not None:
            return chosen
        return self.epoch + (self.unfinished is not None and self.unfinished.counts_as_epoch)

    def begin_epoch(self) -> bool:
        """Move on to the epoch of the iteration that begins. Returns whether the script has chosen it."""
        is_given, self.is_epoch_given = self.is_epoch_given or self.order.epoch_set_by_user() is not None, False
        self.set_epoch(self.next_epoch())
        return is_given

    def skip_spent_epoch(self) -> None:
        if self.pending is not None and self.pending.get("is_spent"):
            self.set_epoch(self.pending["epoch"] + 1)

    def return_to(self, outer: LoaderIteration) -> None:
        """Another iteration has come and gone in the middle of this one."""
        self.set_epoch(outer.epoch)
        self.unfinished, outer.is_interrupted = outer, True
        if outer.upcoming is None:
            self.finish(outer)

    def finish(self, current: LoaderIteration) -> None:
        if self.unfinished is current:
            self.epoch, self.unfinished = current.epoch + 1, None
            self.order.note_own_changes()

    def note_close(self, current: LoaderIteration) -> None:
        """A peek is no epoch, even with so many ranks that its batch is also this rank's last."""
        is_peek = current.batches == 1 and not (current.is_exhausted or current.is_continued or current.is_trained_on)
        if is_peek and self.unfinished is None and self.epoch == current.epoch + 1:
            self.epoch, self.unfinished = current.epoch, current

    def state_dict(self, ranks: int, is_left: bool = False) -> Saved:
        """With `is_left`, the script is done with the unfinished iteration."""
        if self.pending is not None:
            return dict(self.pending)
        state = {"epoch": self.epoch, "seed": self.seed, "processes": ranks, "consumed": 0, "step_start": 0}
        current = self.unfinished
        if current is None or is_left or not (current.is_trained_on or current in active_iterations):
            epoch = self.epoch + (current is not None and current.counts_as_epoch)
            return state | {"epoch": epoch, "order": self.order.state_dict()}
        info, step = current.info, current.info.step
        if current.is_last:
            return state | {"epoch": current.epoch + 1, "order": self.order.state_dict()}
        return state | {
            "consumed": info.after,
            "step_start": info.after if step is None or step.is_ending else step.first,
            "order": current.order_at_start,
            "random_at_start": current.random_at_start,
            "random_before_read": current.random_before_read,
            "generators_after_read": self.order.state_dict()["generators"] if current.is_interrupted else None,
            "snapshot": current.snapshot and tuple(current.snapshot),
        }

    def load_state_dict(self, state: Saved, ranks: int, position: bool) -> None:
        if not {"epoch", "consumed", "order"} <= state.keys():
            raise SettingError(
                f"This is not the state of a prepared loader: its keys are {', '.join(map(str, state)) or 'none'}. "
                "Pass what a prepared loader's state_dict() returned."
            )
        state = dict(state)
        if state["processes"] != ranks:
            # The batches go to other ranks now, so a step that was under way starts again.
            state = for_another_rank(state) | {"consumed": state["step_start"]}
        if not position:
            state = _moved_to(state, 0) | {"skipped_before_read": state["consumed"]}
        self.pending = state
        self.seed = state["seed"]
        self.set_epoch(state["epoch"])
        self.order.load_state_dict(state["order"])


def for_checkpoint(saved: Saved, is_at_end: bool, restart_epoch: bool) -> tuple[Saved, bool]:
    """The state to store, and whether the loop was on the last batch of the epoch before that state's."""
    state = {name: value for name, value in saved.items() if name not in ("is_continued", "stop", "seed_after")}
    if state.pop("is_spent", False):
        state["epoch"], is_at_end = state["epoch"] + 1, True
    if restart_epoch:
        return _moved_to(state, 0) | {"epoch": state["epoch"] - is_at_end}, False
    if state["consumed"] != state["step_start"]:
        # Under global_batch_size, a step that is under way starts again and gives the same result.
        state = _moved_to(state, state["step_start"])
    return state, is_at_end


def at_end_of_previous_epoch(state: Saved, seed_after: int | None) -> Saved:
    """The next iteration gives no batch, so that the code after the loop runs, from `seed_after` if there is one."""
    return state | {"epoch": state["epoch"] - 1, "is_spent": True, "seed_after": seed_after}


def in_training_loop(state: Saved, stop: int | None) -> Saved:
    """The next iteration continues a training loop, and ends at the position `stop`, where the script would leave."""
    return state | {"is_continued": True, "stop": stop}


def for_another_rank(state: Saved) -> Saved:
    """Without what only the rank that saved it can use."""
    return state | {"snapshot": None, "random_before_read": None}


def with_batch_size(state: Saved, saved_size: int | None, size: int | None) -> Saved:
    """Positions count batches, so they move when the batch size has changed."""
    if size is None or saved_size is None or size == saved_size or not state["consumed"]:
        return state
    batches, repeated = divmod(state["consumed"] * saved_size, size)
    if repeated:
        process.warn(
            f"The loader's batch size was {saved_size} and is {size} now, so {repeated} samples are seen again."
        )
    return _moved_to(for_another_rank(state), batches)


def _moved_to(state: Saved, position: int) -> Saved:
    return state | {"consumed": position, "step_start": position, "snapshot": None, "generators_after_read": None}
