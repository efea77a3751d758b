"""The script's epochs, as far as its training loops show them.

A loader counts its own iterations, and an epoch of the script may hold several, over one loader or over many. A new
epoch begins when the loop that began this one comes round again, or when the script says so with `set_epoch`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.loader_state import LoaderState
from paceline._internal.data.origin import CallSite, Origin, call_site

# Where a loop ends, if not at a position.
WHOLE, IRREGULAR = 0, -1


class LoopEnd(NamedTuple):
    """Where a loop over a loader ends: at a position, at `WHOLE` or `IRREGULAR`, or at None if that is not known."""

    loader: LoaderState
    position: int | None


class Loop:
    """One training loop of an epoch.

    Attributes:
        loader: The loader that drives it. Others give batches beside it, and may start again in its middle.
        members: The latest iteration over each loader. There are none in a loop that an earlier run finished.
        known_end: Where that run ended it.
        is_awaited: That run was saved inside it, and this one is about to continue it.
        first: The loader that is asked first for a step's batch.
        may_be_peek: `loader` may turn out to be one whose iterator the script kept after a look at a batch.
    """

    def __init__(self, loader: LoaderState, known_end: int | None = None) -> None:
        self.loader, self.first, self.known_end = loader, loader, known_end
        self.members: dict[LoaderState, LoaderIteration] = {}
        self.site: CallSite | None = None
        self.backward_site: CallSite | None = None
        self.may_be_peek = self.is_awaited = False

    @property
    def leader(self) -> LoaderIteration | None:
        return self.members.get(self.loader)

    @property
    def tied(self) -> list[LoaderIteration]:
        """The leader, and the iterations that are zipped with it."""
        leader = self.leader
        return [each for each in self.members.values() if leader and each.origin.shares_statement(leader.origin)]

    @property
    def lasting(self) -> list[LoaderIteration]:
        """The iterations beside the leader that outlive the loop."""
        return [
            each for each in self.members.values() if each is not self.leader and not each.is_closed and each.uses > 1
        ]

    def join(self, iterations: list[LoaderIteration]) -> None:
        self.members.update((each.loader.progress, each) for each in iterations)

    def repeats(self, other: Loop) -> bool:
        """An iterator that is made anew on StopIteration has another site, but feeds the same backward."""
        is_same_code = other.site in (None, self.site) or other.backward_site == self.backward_site
        return self.loader is other.loader and is_same_code

    def end(self) -> int | None:
        """Where the script has left the loop."""
        leader = self.leader
        if leader is None:
            return self.known_end
        if any(each.is_exhausted or (each.is_last and each.used_until == each.info.after) for each in self.tied):
            return WHOLE
        return leader.used_until


class Epochs:
    """Hears of each backward pass.

    Attributes:
        epoch: The script's epoch that is under way.
        loops: Its training loops so far.
        previous: The loops of the epoch before, if there was one.
        given: The number that the script gave to `set_epoch` for this epoch.
        is_guessed: Epochs have been counted that hold two loops over one loader, and each might have been an epoch.
        takes_turns: Each loop over the first loader has proved to be an epoch, whatever its place in the script.
        works_between: Between two loops, the script has changed a learning rate or evaluated on a training loader.
        names: The `Origin.names` of each iteration so far, and whether one from there was trained on.
        opening: Those of them that came before any training, and have not come since.
        knows_opening: A second epoch has begun, so those belong to no epoch.
    """

    def __init__(self, loaders: list[Any]) -> None:
        self._loaders = loaders
        self.epoch = 0
        self.loops: list[Loop] = []
        self.previous: list[LoopEnd] | None = None
        self.given: int | None = None
        self.is_guessed = self.takes_turns = self.works_between = False
        self.names: dict[str, bool] = {}
        self.opening: set[str] = set()
        self.knows_opening = False
        self._loaders_at_start = len(loaders)
        self._has_trained = False

    def note_request(self, origin: Origin) -> None:
        for name in origin.names:
            if self._has_trained:
                self.opening.discard(name)
            elif name not in self.names:
                self.opening.add(name)
            self.names.setdefault(name, False)

    def note_backward(self, used: list[LoaderIteration]) -> None:
        members = self.loops[-1].members if self.loops else {}
        for each in used:
            if members.get(each.loader.progress) is not each:
                self._place(used)
                return
        if self.loops and self.loops[-1].may_be_peek:
            self._pass_over_peek(self.loops[-1], used)

    def is_inside_batch(self, current: LoaderIteration) -> bool:
        """Whether the script asks this iteration for a batch in the middle of the code for another loader's."""
        last = self.loops[-1] if self.loops else None
        first = None if last is None else last.members.get(last.first)
        if last is None or first is None or first is current or first.is_closed:
            return False
        return last.members.get(current.loader.progress) is current

    def expected_end(self, index: int) -> int | None:
        """Where this epoch's loop of that index has ended in earlier epochs."""
        previous = (self.previous or [])[index : index + 1]
        return previous[0].position if previous and previous[0].loader is self.loops[index].loader else None

    def ends(self) -> list[LoopEnd]:
        """What `previous` becomes when this epoch is over."""
        ends = []
        for index, loop in enumerate(self.loops):
            expected, end = self.expected_end(index), loop.end()
            if loop.leader is not None and loop.leader.is_continued:
                end = None  # A count of the script's own has started again in the middle.
            is_regular = None in (expected, end) or expected == end
            ends.append(LoopEnd(loop.loader, (expected if end is None else end) if is_regular else IRREGULAR))
        return ends

    @property
    def repeats_first_loader(self) -> bool:
        return self.given is None and any(loop.loader is self.loops[0].loader for loop in self.loops[1:])

    def _place(self, used: list[LoaderIteration]) -> None:
        self.names.update((name, True) for each in used for name in each.origin.names)
        for index, loop in enumerate(self.loops):
            if loop.leader in used:
                # The loops since were inside this one's body.
                for inner in self.loops[index + 1 :]:
                    loop.join(list(inner.members.values()))
                del self.loops[index + 1 :]
                loop.join(used)
                return
        last = self.loops[-1] if self.loops else None
        new = [each for each in used if each.uses == 1]
        if last is not None and last.is_awaited:
            new = [each for each in new if each.loader.progress is last.loader] or new
        if last is not None and last.leader is not None and not last.leader.is_closed:
            new = [
                each for each in new if each.loader.progress is last.loader or each.loader.progress not in last.members
            ]
        if new or last is None:
            self._begin_loop(_leader_of(new or used), used)
        else:
            last.join(used)

    def _begin_loop(self, leader: LoaderIteration, used: list[LoaderIteration]) -> None:
        loop = Loop(leader.loader.progress)
        loop.join(used)
        loop.first = used[0].loader.progress
        loop.site, loop.backward_site = leader.origin.site, call_site()
        loop.may_be_peek = not self._has_trained and leader.origin.is_kept and len(used) > 1
        had_trained, self._has_trained = self._has_trained, True
        if self.loops and self.loops[-1].is_awaited and leader.is_continued:
            self.loops[-1] = loop
            return
        epoch, is_given = self._epoch_of(loop, leader)
        if not self.loops or epoch is not None:
            if self.loops:
                self.knows_opening |= had_trained
                loop.members = {each.loader.progress: each for each in self.loops[0].lasting} | loop.members
                self.is_guessed |= not is_given and self.repeats_first_loader and not self.takes_turns
                self.previous = self.ends()[-1:] if self.takes_turns else self.ends()
            self.epoch, self.loops = self.epoch if epoch is None else epoch, []
            self.given = self.epoch if is_given else None
            self.is_guessed &= not is_given
            self._loaders_at_start = len(self._loaders)
        self.loops.append(loop)

    def _epoch_of(self, loop: Loop, leader: LoaderIteration) -> tuple[int | None, bool]:
        """The number of the epoch that this loop begins, if it begins one, and whether the script has given it."""
        given = next((each.epoch for each in (leader, *loop.tied) if each.is_epoch_given), None)
        if not self.loops:
            return given, given is not None
        first = self.loops[0]
        is_new_loader = leader.loader.number >= self._loaders_at_start and first.site in (None, loop.site)
        follows = self.given is not None and given == self.given + 1
        if given is not None and (loop.loader is first.loader or is_new_loader or follows):
            return (None if given == self.given else given), True
        if loop.repeats(first) or is_new_loader:
            return self.epoch + (len(self.loops) if self.takes_turns else 1), False
        if all(each.loader is loop.loader for each in self.loops):
            # A later loop that comes twice in a row was an epoch itself, as after a warm-up.
            self.takes_turns |= loop.repeats(self.loops[-1])
            if self.takes_turns:
                return self.epoch + len(self.loops), False
        return None, False

    def _pass_over_peek(self, loop: Loop, used: list[LoaderIteration]) -> None:
        if used:
            loop.may_be_peek = False
            if loop.leader not in used:
                leader = _leader_of(used)
                loop.loader, loop.site, loop.members = leader.loader.progress, leader.origin.site, {}
                loop.first = used[0].loader.progress
                loop.join(used)


def _leader_of(iterations: list[LoaderIteration]) -> LoaderIteration:
    """The one that the `for` statement drives. Iterators that outlive the loop are older, or inside a generator."""
    begun = min(each.origin.begun or 0 for each in iterations)
    ready = [each for each in iterations if each.origin.created < begun] or iterations
    latest = max(ready, key=lambda each: each.origin.created)
    outer = (each for each in iterations if len(each.origin.site) < len(latest.origin.site))
    return next((each for each in outer if each.origin.shares_statement(latest.origin)), latest)
