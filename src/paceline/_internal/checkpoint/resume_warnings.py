"""Saying where a resumed run may differ from an unbroken one, and how to write the loop so that it does not."""

from __future__ import annotations

from paceline._internal.checkpoint.loop_position import Record
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.origin import Origin
from paceline._internal.loop.epochs import IRREGULAR, WHOLE, Epochs, Loop
from paceline._internal.runtime import process

_PLAIN_LOOP = (
    "Train on each batch before you fetch the next: `for batch in loader`, inside `while True` for an endless stream. "
    "A prepared loader reads ahead by itself."
)
_COUNT_STEPS = "Leave the loop by a count of optimizer steps that begins at start.step."
_SET_EPOCH = "Call loader.set_epoch(epoch) before each training loop"
STRAY = (
    "the script trains on batches that no open loop over a prepared loader holds, as with itertools.cycle, a "
    "prefetcher, list(loader) or next(iter(loader)), so its position is unknown. Batches may be lost, repeated or in "
    f"another order, and start.epoch may be wrong. start.step is right. {_PLAIN_LOOP}"
)
AHEAD = (
    "the loop had fetched more batches than it had trained on, as a prefetcher does. They count as seen, so they are "
    f"lost. {_PLAIN_LOOP}"
)
CYCLED = (
    "itertools.cycle repeats the batches that it has stored, and those are not in the checkpoint. It now stores other "
    f"ones, and perhaps only the rest of the epoch. {_PLAIN_LOOP}"
)
GUESSED = (
    "the script trains on one loader in several loops. They were taken to be parts of one epoch, and if each is an "
    f"epoch of its own, start.epoch is too low. {_SET_EPOCH} to settle that."
)
UNEVEN = (
    "earlier epochs left the loop at different batches, so where this one ends is unknown. If the script counts the "
    f"loop's batches, that count starts again, and the epoch gets too many. {_COUNT_STEPS}"
)
RECOUNTED = (
    "the script leaves each epoch's loop early, and the epoch that was resumed ended at another batch than the one "
    f"after it. A count of batches, as in islice or enumerate, starts again at a resume. {_COUNT_STEPS}"
)
UNFINISHED = (
    "it was saved after a loop of its first epoch, which was taken for the end of that epoch. Epochs turn out to have "
    "a further training loop, which that one has missed. Save inside a loop, or after the epoch's last."
)
SKIPPED = (
    "it was saved on an epoch's last batch and went on with the next epoch, so any code after that epoch's loop did "
    "not run. The script turns out to change a learning rate or to evaluate between epochs. Register any object with "
    "register_for_checkpointing, and a resumed run runs that code."
)
POSITION_TAKEN = (
    "a loop has read the rest of the saved epoch without training on it, and training has started the loader again. If "
    "that loop evaluates, prepare a second loader for it."
)
NOT_ARRIVED = (
    "it trains before it has come back to the loop in which it was saved, so that training may be a repeat. Run the "
    "same loops as the saved run, from start.epoch on."
)


def warn(reason: str) -> None:
    process.warn(f"The resumed run may differ from an unbroken one: {reason}")


def warn_of_loader(number: int, saved: Record, length: int | None, batch_size: int | None, is_global: bool) -> None:
    """`saved` is the record of a loader that continues in the middle of an epoch."""
    if None not in (saved.get("length"), length) and saved["length"] != length:
        warn(
            f"the dataset of prepared loader {number} had {saved['length']} samples and has {length} now, so in this "
            "epoch samples may be repeated or skipped. Resume with the earlier data, and change it between epochs."
        )
    if not is_global and None not in (saved["batch_size"], batch_size) and saved["batch_size"] != batch_size:
        warn(
            f"the batch size of prepared loader {number} was {saved['batch_size']} and is {batch_size} now, so steps "
            "hold other samples, and an epoch has another number of them. Use the earlier size, or set "
            "global_batch_size from the start."
        )


class ResumeChecks:
    """Warns at a resume of what the checkpoint shows, and later of what only the resumed run can show."""

    def __init__(self, position: Record, epochs: Epochs, is_stray: bool) -> None:
        self._position, self._epochs = position, epochs
        self._has_warned = False
        self._unchecked_cycles = set(position.get("cycle_suspects", ()))
        self._resumed: tuple[int, int, int | None] | None = None  # The loop's index, its batches, and its end.
        self._suspect: Loop | None = None
        if is_stray:
            self._warn(STRAY)
        elif position.get("is_ahead"):
            self._warn(AHEAD)
        elif position.get("is_guessed"):
            self._warn(GUESSED)
        elif position.get("open", {}).get("end") == IRREGULAR:
            self._warn(UNEVEN)

    @property
    def is_done(self) -> bool:
        return self._has_warned or self._epochs.epoch > self._position["epoch"] + 2

    def finds_cycle(self, number: int, origin: Origin) -> bool:
        """Whether `itertools.cycle` has the first training iteration over the loader of this number."""
        if number not in self._unchecked_cycles or origin.was_untrained(self._position["names"]):
            return False
        self._unchecked_cycles.remove(number)
        if is_cycled := origin.is_cycled():
            self._warn(CYCLED)
        return is_cycled

    def after_step(self, has_stray_step: bool) -> None:
        position, epochs = self._position, self._epochs
        if (
            has_stray_step
            and ("open" in position or position.get("skips_end"))
            and epochs.epoch <= position["epoch"] + 1
        ):
            self._warn(STRAY)
        is_after_assumed_end = position.get("is_end_assumed") and epochs.epoch == position["epoch"]
        if is_after_assumed_end and len(epochs.loops) > len(position["previous"]):
            before = epochs.loops[-2].leader
            if before is None or before.is_closed:
                self._warn(UNFINISHED)
        if self._suspect is not None and epochs.loops[-1] is not self._suspect:
            self._warn(RECOUNTED)

    def look_between_loops(self) -> None:
        if self._epochs.works_between and self._position.get("skips_end"):
            self._warn(SKIPPED)

    def iteration_ends(self, current: LoaderIteration) -> None:
        """Compare the loop that was resumed with the same loop of the next epoch."""
        loops = self._epochs.loops
        index = next((index for index, loop in enumerate(loops) if loop.leader is current), None)
        if index is not None and current.is_continued:
            self._resumed = index, current.uses, loops[index].end()
        elif self._resumed is not None and index == self._resumed[0]:
            (_, uses, resumed_end), self._resumed, end = self._resumed, None, loops[index].end()
            if end == resumed_end:
                return
            if self._position.get("open", {}).get("end") not in (None, WHOLE):
                is_wrong = end == WHOLE or (end or 0) > (resumed_end or 0)  # A shorter one may be the run's last.
            else:
                is_wrong = WHOLE not in (end, resumed_end) and uses == current.uses
                if resumed_end == WHOLE and uses <= current.uses:
                    self._suspect = loops[index]  # Unless it is the run's last.
            if is_wrong:
                self._warn(RECOUNTED)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(reason)
