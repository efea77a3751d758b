"""The keys through which the ranks' watchdogs talk: one that all poll, and the answers to it."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from paceline._internal.runtime.watchdog.report import Status, decode

CHECK, REPORT, END, CLOSING = "check", "report", "end", "closing"
SECONDS_TO_ANSWER = 3.0


class Call(NamedTuple):
    """`kind` is CHECK or REPORT to ask all ranks for their status, END for an error, or CLOSING if the store goes."""

    number: int = 0
    kind: str = ""
    rank: int = 0
    text: str = ""


class StoreProtocol:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        """`store` is a torch store, whose type stubs lack `append`."""
        self._store, self._rank, self._size = store, rank, size

    def current_call(self) -> Call:
        """In one round trip, whether the key exists or not."""
        return Call(*json.loads(self._store.compare_set("call", "", json.dumps(Call()))))

    def try_to_call(self, after: Call, kind: str) -> Call:
        """The call that stands afterwards. Of many ranks that try at once, one succeeds."""
        own = Call(after.number + 1, kind, self._rank)
        return Call(*json.loads(self._store.compare_set("call", json.dumps(after), json.dumps(own))))

    def announce(self, kind: str, text: str) -> None:
        self._store.set("call", json.dumps(Call(-1, kind, self._rank, text)))

    def answer(self, call: Call, status: Status) -> None:
        self._store.append(f"answers/{call.number}", status.encode())
        self._store.add(f"answered/{call.number}", 1)

    def collect(self, call: Call) -> list[Status]:
        """The answers, and the last statuses of the ranks that have exited."""
        deadline, counter = time.monotonic() + SECONDS_TO_ANSWER, f"answered/{call.number}"
        while self._store.add(counter, 0) + self.count_exits() < self._size and time.monotonic() < deadline:
            time.sleep(0.1)
        answers = decode(self._store.get(f"answers/{call.number}"))
        for key in (counter, f"answers/{call.number}"):
            self._store.delete_key(key)
        return list({status.rank: status for status in [*answers, *self.exit_statuses()]}.values())

    def announce_need(self, collective: Sequence[Any]) -> None:
        """Name the group and the number of a collective without which this rank cannot go on."""
        self._store.set("needed", json.dumps(list(collective)))

    def latest_need(self) -> list[Any]:
        return list(json.loads(self._store.compare_set("needed", "", "[]")))

    def count_exits(self) -> int:
        return int(self._store.add("exits", 0))

    def exit_statuses(self) -> list[Status]:
        return decode(self._store.get("exit_statuses")) if self.count_exits() else []

    def announce_exit(self, status: Status) -> None:
        self._store.append("exit_statuses", status.encode())
        self._store.add("exits", 1)

    def sign_off(self) -> None:
        """This rank will not use the store again."""
        self._store.add("signed off", 1)

    def close(self, exit_status: Status, seconds: float) -> None:
        """Called where the store is kept. torch prints a backtrace on each rank that finds it gone."""
        if self.current_call().kind != END:
            self.announce(CLOSING, exit_status.encode())
        deadline = time.monotonic() + seconds
        while self._store.add("signed off", 0) < self._size - 1 and time.monotonic() < deadline:
            time.sleep(0.02)
