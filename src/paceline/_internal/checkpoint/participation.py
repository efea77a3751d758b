"""Finding out whether the other ranks take part in a save or a load.

Scripts written for Accelerate, diffusers' examples among them, often call `save_state` on the main process only. A
collective would then hang, so the ranks first announce themselves through torch's key-value store.
"""

from __future__ import annotations

import itertools
import sys
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import xxhash

from paceline._internal.core.errors import CollectiveError
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.watchdog import collective_log
from paceline._internal.runtime.watchdog.watchdog import has_exited, is_another_rank_held_up

# Seconds that the main process waits for the others: at first, and at a line where they have come before.
FIRST_WAIT, LATER_WAIT = 20.0, 300.0
_USUAL_WAIT = 0.5  # After this it looks for proof that they cannot come.
_WAIT_FOR_MAIN = 1800.0
_TOGETHER = "together"

_trackers: weakref.WeakKeyDictionary[Any, _CallTracker] = weakref.WeakKeyDictionary()


def all_ranks_participate(world: Group, operation: str, name: str, step: int, waits_long: bool = False) -> bool:
    """False if the main process goes ahead alone, or has done so. All that ask get the same answer.

    Args:
        waits_long: Wait long from the first call on, because the main process can do nothing alone.
    """
    if world.size == 1:
        return True
    assert world.cpu_group is not None
    tracker = _trackers.setdefault(world.cpu_group, _CallTracker())
    store, topic = world.cpu_group.get_group_store(), f"paceline/{operation}/{name}"
    stack = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(sys._getframe())]
    line = xxhash.xxh3_64_hexdigest(ascii(stack).encode())
    # Tells a rank that names another folder, such as a temporary one of its own, not to wait for rank 0.
    left_key = tracker.next_key(f"paceline/left/{line}/{step}")
    if world.rank == 0:
        is_together = tracker.decide(store, topic, f"alone at {step}", world.size - 1, line, waits_long)
        if not is_together:
            store.set(left_key, name)
        return is_together
    with collective_log.Operation(None, "wait", operation):
        return tracker.ask(store, topic, f"alone at {step}", left_key)


class _CallTracker:
    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._latest_key_at: dict[str, str] = {}

    def decide(self, store: Any, topic: str, alone: str, others: int, line: str, waits_long: bool) -> bool:
        key = self.next_key(topic)
        earlier, self._latest_key_at[line] = self._latest_key_at.get(line), key
        if waits_long:
            timeout = LATER_WAIT
        elif earlier is None:
            timeout = FIRST_WAIT
        elif store.add(f"{earlier}/arrived", 0) < others:
            timeout = 0.0
        else:
            timeout = LATER_WAIT if store.get(earlier).decode() == _TOGETHER else FIRST_WAIT

        def are_all_here() -> bool:
            return bool(store.add(f"{key}/arrived", 0) >= others)

        if not _comes_true(are_all_here, min(timeout, _USUAL_WAIT)):
            _comes_true(lambda: are_all_here() or is_another_rank_held_up(), timeout - _USUAL_WAIT)
        return bool(store.compare_set(key, "", _TOGETHER if are_all_here() else alone).decode() == _TOGETHER)

    def ask(self, store: Any, topic: str, alone: str, left_key: str) -> bool:
        key = self.next_key(topic)
        # The main process may have used this name at earlier steps, on its own.
        while store.check([key]) and store.get(key).decode() not in (alone, _TOGETHER):
            key = self.next_key(topic)
        store.add(f"{key}/arrived", 1)

        def is_decided() -> bool:
            return bool(store.check([key]) or store.check([left_key]))

        _comes_true(lambda: has_exited(0) or is_decided(), _WAIT_FOR_MAIN)
        if not is_decided():
            cause = "has exited without joining" if has_exited(0) else f"has not joined, in {_WAIT_FOR_MAIN:.0f} s,"
            raise CollectiveError(
                f"The main process {cause} {topic.removeprefix('paceline/')}. "
                "Make the call on all processes, with the same folder."
            )
        return bool(store.compare_set(key, "", alone).decode() == _TOGETHER)

    def next_key(self, topic: str) -> str:
        self._calls[topic] += 1
        return f"{topic}/{self._calls[topic]}"


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls, since a blocking wait would lock the store's connection for other threads."""
    deadline, pauses = time.monotonic() + seconds, (min(0.1, 0.0005 * 1.2 ** min(n, 40)) for n in itertools.count())
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(next(pauses))
    return True
