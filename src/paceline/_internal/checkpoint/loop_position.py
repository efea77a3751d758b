"""The saved form of the script's place among its epochs and their loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.loader_state import LoaderState
from paceline._internal.loop.epochs import WHOLE, Epochs, Loop, LoopEnd

Record = dict[str, Any]


def restore(epochs: Epochs, position: Record, loaders: list[LoaderState], keeps_ends: bool) -> None:
    """Put the count of epochs into a fresh `Epochs`. The ends of loops hold only while batches are cut as before."""
    epochs.epoch, epochs.given = position["epoch"], position.get("given")
    epochs.is_guessed, epochs.takes_turns = position["is_guessed"], position["takes_turns"]
    epochs.works_between = position["works_between"]
    epochs.names = dict(position["names"])  # A finished loop gets no batch now, and would pass for an evaluation.
    epochs.opening, epochs.knows_opening = set(position.get("opening", ())), position.get("knows_opening", False)
    previous = position["previous"]
    if previous is not None and all(index < len(loaders) for index, _ in previous):
        epochs.previous = [LoopEnd(loaders[index], end if keeps_ends else None) for index, end in previous]


class LoopPosition:
    """Where a save finds the script. There must have been a training loop.

    Args:
        epochs: The loops so far.
        rewound: Loaders whose loop has ended, but whose epoch is not over until the code after the loop has run.
        has_work_between: Code between two epochs may change the run.

    Attributes:
        continued: The iterations of the latest loop that a resumed run continues.
        at_end: The loaders of that loop which give a resumed run no batch, so that it leaves the loop at once.
        is_epoch_over: A resumed run starts with the next epoch.
    """

    def __init__(self, epochs: Epochs, rewound: Sequence[LoaderState], has_work_between: bool) -> None:
        self._epochs = epochs
        last, index = epochs.loops[-1], len(epochs.loops) - 1
        self._finished = [loop for number, loop in enumerate(epochs.loops[:-1]) if self._is_over(number, False)]
        self.continued: list[LoaderIteration] = []
        self.at_end: list[LoaderState] = []
        is_complete = epochs.previous is None or len(epochs.previous) == len(epochs.loops)
        is_over = self._is_over(index, True)
        if last.leader is not None and last.leader.is_closed and any(each in rewound for each in last.members):
            self.at_end, is_over = [each.loader.progress for each in last.tied if each.is_closed], False
        elif not is_over:
            self.at_end = [each.loader.progress for each in last.tied if each.is_last]
            if self._is_at_usual_end(index) and last.loader not in self.at_end:
                self.at_end.append(last.loader)
            self.continued = [each for loader, each in last.members.items() if loader not in self.at_end]
            # Some scripts fail after a loop without a batch, so they are spared one where nothing depends on it.
            is_over = is_complete and not has_work_between and len(self.at_end) == len(last.tied)
        self.is_epoch_over = is_over and is_complete
        if is_over:
            self._finished.append(last)

    def is_left(self, iteration: LoaderIteration) -> bool:
        """Whether the script is done with an iteration that has batches left."""
        if iteration.loader.progress in self.at_end or any(loop.leader is iteration for loop in self._finished):
            return True
        return iteration.is_closed and iteration not in self.continued

    def replays_end(self, loader: LoaderState) -> bool:
        """Whether a resumed run is to get no batch from the loader's next iteration."""
        return loader in self.at_end and self._epochs.loops[-1] not in self._finished

    def record(self, loaders: list[LoaderState]) -> Record:
        epochs, ends = self._epochs, self._epochs.ends()

        def saved(ends: list[LoopEnd] | None) -> list[tuple[int, int | None]] | None:
            return None if ends is None else [(loaders.index(end.loader), end.position) for end in ends]

        def saved_loop(loop: Loop) -> Record:
            return {
                "loader": loaders.index(loop.loader),
                "loaders": [loaders.index(each) for each in loop.members],
                "name": loop.leader and loop.leader.origin.name,
                "end": ends[epochs.loops.index(loop)].position,
            }

        record: Record = {
            "is_guessed": epochs.is_guessed,
            "is_ahead": any(each.is_fetched_ahead and not each.is_closed for each in epochs.loops[-1].members.values()),
            "takes_turns": epochs.takes_turns,
            "works_between": epochs.works_between,
            "names": dict(epochs.names),
            "opening": sorted(epochs.opening),
            "knows_opening": epochs.knows_opening,
        }
        if self.is_epoch_over:
            return record | {
                "epoch": epochs.epoch + 1,
                "is_guessed": epochs.is_guessed or epochs.repeats_first_loader,
                "previous": saved(ends),
                "seed_after": self.seed_after if self.at_end else None,
                "skips_end": bool(self.at_end),
                "is_end_assumed": epochs.previous is None,
            }
        record |= {"epoch": epochs.epoch, "given": epochs.given, "previous": saved(epochs.previous)}
        record["finished"] = [saved_loop(loop) for loop in self._finished]
        if epochs.loops[-1] not in self._finished:
            record["open"] = saved_loop(epochs.loops[-1]) | {"end": epochs.expected_end(len(epochs.loops) - 1)}
            # A loop that is still on its first batch has the latest one inside its body.
            around = (loop for loop in epochs.loops[:-1] if loop not in self._finished)
            record["open"]["loaders"] += [loaders.index(x.loader) for x in around if x.leader and x.leader.uses == 1]
        return record

    @property
    def seed_after(self) -> int | None:
        """Under `global_batch_size`, the seed from which the code after the latest loop draws."""
        return next((each.seed for each in self._epochs.loops[-1].tied if each.trained), None)

    def may_be_cycled(self, loader: LoaderState) -> bool:
        """A `cycle` that each epoch makes anew, beside another loader, loses nothing between two epochs."""
        beside = (loop.members.get(loader) for loop in self._epochs.loops if len(loop.members) > 1)
        return not (self.is_epoch_over and any(each is not None and each.is_closed for each in beside))

    def _is_at_usual_end(self, index: int) -> bool:
        leader, end = self._epochs.loops[index].leader, self._epochs.expected_end(index)
        return leader is not None and end != WHOLE and end == leader.used_until

    def _is_over(self, index: int, is_latest: bool) -> bool:
        """A loop that was left just before the save, at no usual place, was left to stop the run."""
        loop = self._epochs.loops[index]
        leader = loop.leader
        if leader is None:
            return True
        has_ended = self._is_at_usual_end(index) or any(each.is_last for each in loop.tied)
        if not is_latest:
            return leader.is_closed or has_ended
        return leader.is_closed and (has_ended or loop.loader.unfinished is not leader)
