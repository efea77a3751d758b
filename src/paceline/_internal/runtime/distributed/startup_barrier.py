"""The barrier at which ranks start, and the list of those that a launcher has seen exit."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from paceline._internal.runtime.environments.detect import RankInfo

# Set by a launcher that opens a new store for every start of its workers.
FRESH_STORE_VARIABLE = "PACELINE_FRESH_STORE"
_EXITS = "paceline/exited"


class StartupBarrier:
    """Gives the processes that are alive now a name that no earlier ones have had in this store.

    torchrun keeps its store over restarts, and its count of restarts can differ between nodes.
    """

    def __init__(self, store: Any, rank_info: RankInfo) -> None:
        self._store, self._rank_info, self._start = store, rank_info, time.monotonic()
        self.name = ""
        if rank_info.rank == 0:
            self.name = str(store.add("count", 1))
            store.set("state", f"open {self.name}")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def pause(self) -> float:
        """Seconds until it is worth asking again."""
        return min(0.5, 0.005 + self.seconds / 20)

    def is_complete(self) -> bool:
        if self._rank_info.rank == 0:
            if self._store.add(f"arrived/{self.name}", 0) < self._rank_info.size - 1:
                return False
            self._store.set("state", f"complete {self.name}")
            return True
        # A call that dead processes have left open is never completed, and the next one replaces it.
        state, name = self._store.compare_set("state", "", "none 0").decode().split()
        if state == "open" and name != self.name:
            self.name = name
            self._store.add(f"arrived/{name}", 1)
        return bool(state == "complete" and name == self.name)


def record_exits(store: Any, ranks: Iterable[int]) -> None:
    store.append(_EXITS, "".join(f"{rank} " for rank in ranks))


def exited_ranks(store: Any) -> list[int]:
    return sorted(map(int, store.get(_EXITS).split())) if store.check([_EXITS]) else []
