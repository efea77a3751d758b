"""The watchdog's two threads. One looks at this rank. The other talks to the store, which a dead link can block."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from paceline._internal.core.errors import CollectiveError
from paceline._internal.core.settings.stalls import END_ON_STALL, STALL_TIMEOUT, recorder_variables
from paceline._internal.runtime.distributed.startup_barrier import StartupBarrier
from paceline._internal.runtime.distributed.stores import connect_store
from paceline._internal.runtime.environments.detect import RankInfo
from paceline._internal.runtime.watchdog import collective_log
from paceline._internal.runtime.watchdog.faults import find_fault, has_yet_to_enter
from paceline._internal.runtime.watchdog.report import ADVICE, Status, decode, describe, exit_headline
from paceline._internal.runtime.watchdog.stack_sampler import SECONDS_BEFORE_CHECK, StackSampler, Wait
from paceline._internal.runtime.watchdog.store_protocol import (
    CHECK,
    CLOSING,
    END,
    REPORT,
    SECONDS_TO_ANSWER,
    Call,
    StoreProtocol,
)

_SECONDS_BETWEEN_SAMPLES = 0.5
_SECONDS_BETWEEN_POLLS = 1.0
_SECONDS_WITHOUT_STORE = 10.0
_SECONDS_TO_STOP = 15.0
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")
_log = logging.getLogger(__name__)

_watchdog: Watchdog | None = None
# Their `on_stall(report)` is called on another thread, on the rank that makes a report.
stall_listeners: weakref.WeakSet[Any] = weakref.WeakSet()


def start_watchdog(
    rank_info: RankInfo,
    device: torch.device,
    host: str,
    port: int,
    prefix: str,
    store_rank: int | None,
    may_be_stale: bool,
) -> None:
    """Watch the calling thread.

    Args:
        store_rank: The rank whose process holds the store, if it is not a launcher.
        may_be_stale: The store may hold the exits and verdicts of the processes from before a restart.
    """
    global _watchdog
    stop_watchdog()
    collective_log.clear()

    def connect(stopping: threading.Event) -> Store | None:
        store = PrefixStore(f"{prefix}/watch", connect_store(host, port, timedelta(seconds=10)))
        if not may_be_stale:
            return store
        barrier = StartupBarrier(store, rank_info)
        while not barrier.is_complete():
            if stopping.wait(barrier.pause):
                return None
        return PrefixStore(barrier.name, store)

    if STALL_TIMEOUT.resolve().value:
        os.environ.update(recorder_variables())
        _watchdog = Watchdog(rank_info, device, connect, store_rank)


def explain_lost_peers() -> None:
    """From now on, an uncaught error about a lost connection says which rank has exited."""
    if _watchdog is not None:
        _watchdog.wrap_excepthook()


def has_exited(rank: int) -> bool:
    """Whether a check of a long wait has found that the rank is gone. For waits that are not collectives."""
    return _watchdog is not None and rank in _watchdog.known_exits


def is_another_rank_held_up() -> bool:
    """Whether some rank has exited, or waits in a collective that this one has yet to enter. That takes 2 s to show."""
    return _watchdog is not None and _watchdog.is_another_rank_held_up()


def release_sampled_frame() -> None:
    """After a long wait, the watchdog holds that call's stack until its next sample, and with it some tensors."""
    if _watchdog is not None:
        _watchdog.sampler.release_frame()


@atexit.register
def stop_watchdog() -> None:
    global _watchdog
    watchdog, _watchdog = _watchdog, None
    if watchdog is not None and watchdog.owner == os.getpid():
        watchdog.stop()


class Watchdog:
    def __init__(
        self,
        rank_info: RankInfo,
        device: torch.device,
        connect: Callable[[threading.Event], Store | None],
        store_rank: int | None,
    ) -> None:
        self.owner = os.getpid()
        self._rank_info, self._device, self._connect, self._store_rank = rank_info, device, connect, store_rank
        self._timeout, self._ends_job = STALL_TIMEOUT.resolve().value, END_ON_STALL.resolve().value
        self.sampler = StackSampler(rank_info.rank, device)
        self._stopping, self._is_ending = threading.Event(), False
        self._exit_status: Status | None = None
        self._exited: list[Status] = []
        self.known_exits: set[int] = set()
        self._announced: Wait | None = None
        self._protocol: StoreProtocol | None = None
        self._need_met: list[Any] = []
        self._call, self._call_seen, self._last_contact = Call(), -SECONDS_TO_ANSWER, time.monotonic()
        self._threads = [
            threading.Thread(target=self._run, args=(work,), name="paceline-watchdog", daemon=True)
            for work in (self._sample, self._poll_store)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """The threads must be gone before Python is: one that returns from torch afterwards aborts the process."""
        try:
            self._exit_status = self._exit_status or self.sampler.exit_status()
        finally:
            self._stopping.set()
            for thread in self._threads:
                thread.join(_SECONDS_TO_STOP)

    def is_another_rank_held_up(self) -> bool:
        if self._protocol is None:
            return False
        need = self._protocol.latest_need()
        if need and need != self._need_met:
            if has_yet_to_enter(self.sampler.exit_status(), *need):
                return True
            self._need_met = need  # Reading torch's recorder is too slow to repeat at every call.
        return self._protocol.count_exits() > 0

    def wrap_excepthook(self) -> None:
        show = sys.excepthook

        def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            is_own_thread = threading.current_thread() in self._threads
            has_lost_peer = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
            if self.owner == os.getpid() and not is_own_thread and has_lost_peer:
                self.stop()  # That fetches the exit statuses.
                if self._is_ending:
                    return
                if exited := [each.rank for each in self._exited if each.rank != self._rank_info.rank]:
                    cause, error = error, CollectiveError(f"{exit_headline(exited)} {ADVICE}")
                    kind, error.__cause__, trace = CollectiveError, cause, None
            show(kind, error, trace)

        sys.excepthook = explain

    def _run(self, work: Callable[[], None]) -> None:
        try:
            if self._device.type == "cuda":
                # Reading NCCL's recorder queries events, which would give a new thread a context on the first GPU.
                torch.cuda.set_device(self._device)
            work()
        except Exception:  # The store is gone, most likely. Whatever it is, the job must not suffer from it.
            _log.debug("A thread of the watchdog has stopped.", exc_info=True)

    def _sample(self) -> None:
        while not self._stopping.wait(_SECONDS_BETWEEN_SAMPLES):
            self.sampler.sample()
            wait = self.sampler.wait
            if self._announced is not None and self._announced is not wait:
                _say(f"the wait has ended, after {self._announced.seconds:.0f} s.")
                self._announced = None
            is_cut_off = time.monotonic() - self._last_contact > _SECONDS_WITHOUT_STORE
            if wait is not None and wait.seconds >= SECONDS_BEFORE_CHECK and (is_cut_off or self._call.kind == CLOSING):
                self._judge_alone(wait)

    def _judge_alone(self, wait: Wait) -> None:
        statuses = [self.sampler.status(), *self._exited]
        if fault := find_fault(statuses):
            self._end_job(f"{fault}\n{describe(statuses, 0)}\n{ADVICE}")
        if not wait.is_reported and wait.seconds >= self._timeout + _SECONDS_WITHOUT_STORE:
            wait.is_reported = True
            if self._ends_job or self._rank_info.local_rank == 0:
                self._report(wait, f"{describe(statuses, 0)}\n  The other ranks are out of reach: the store is silent.")

    def _poll_store(self) -> None:
        if (store := self._connect(self._stopping)) is None:
            return
        protocol = self._protocol = StoreProtocol(store, self._rank_info.rank, self._rank_info.size)
        while not self._stopping.wait(_SECONDS_BETWEEN_POLLS):
            self._handle(protocol, protocol.current_call())
            if self._call.kind == CLOSING:
                return
            self._announce_need(protocol)
            if (wait := self.sampler.wait) is not None and (kind := self._call_needed(protocol, wait)):
                call = protocol.try_to_call(self._call, kind)
                self._handle(protocol, call)
                if call.rank == self._rank_info.rank and call.kind == kind:
                    self._judge(protocol, wait, call)
            if self._call.kind == CLOSING:
                return
        self._leave(protocol)

    def _announce_need(self, protocol: StoreProtocol) -> None:
        wait = self.sampler.wait
        if wait is not None and wait.was_looked_up and not wait.is_need_announced:
            wait.is_need_announced = True
            if needs := self.sampler.status().needs:
                protocol.announce_need(needs)

    def _handle(self, protocol: StoreProtocol, call: Call) -> None:
        self._last_contact = time.monotonic()
        if call == self._call:
            return
        self._call, self._call_seen = call, time.monotonic()
        if call.kind == END:
            self._end_job(f"{call.text} See the report of rank {call.rank}.")
        elif call.kind == CLOSING:
            self._exited = decode(call.text)
            protocol.sign_off()
        else:
            protocol.answer(call, self.sampler.status())
            if (wait := self.sampler.wait) is not None:
                wait.is_reported = wait.is_reported or call.kind == REPORT
                if wait.seconds >= SECONDS_BEFORE_CHECK:
                    wait.check_at, wait.exits_checked = float("inf"), protocol.count_exits()

    def _call_needed(self, protocol: StoreProtocol, wait: Wait) -> str | None:
        if time.monotonic() - self._call_seen < SECONDS_TO_ANSWER - _SECONDS_BETWEEN_POLLS:
            return None  # Every rank must get to see the last call.
        if wait.seconds >= self._timeout and not wait.is_reported:
            return REPORT
        has_news = wait.seconds >= SECONDS_BEFORE_CHECK and protocol.count_exits() > wait.exits_checked
        return CHECK if has_news or wait.seconds >= wait.check_at else None

    def _judge(self, protocol: StoreProtocol, wait: Wait, call: Call) -> None:
        statuses = protocol.collect(call)
        self.known_exits = {each.rank for each in statuses if each.has_exited}
        if len(statuses) < self._rank_info.size:
            wait.check_at = 2 * wait.seconds
        if fault := find_fault(statuses):
            self._end_job(f"{fault}\n{describe(statuses, self._rank_info.size)}\n{ADVICE}", protocol)
        elif call.kind == REPORT and self.sampler.wait is wait:
            self._report(wait, describe(statuses, self._rank_info.size), protocol)

    def _report(self, wait: Wait, places: str, protocol: StoreProtocol | None = None) -> None:
        headline = f"rank {self._rank_info.rank} has waited {wait.seconds:.0f} s for other ranks"
        for listener in list(stall_listeners):  # On a thread of its own, since a hung disk may be the very cause.
            writer = threading.Thread(target=listener.on_stall, args=(f"{headline}.\n{places}",), daemon=True)
            writer.start()
            writer.join(_SECONDS_BETWEEN_POLLS)
        if self._ends_job:
            self._end_job(f"The job has stalled: {headline}, and end_on_stall is set.\n{places}", protocol)
        _say(f"{headline}. The job goes on; --end_on_stall would end it.\n{places}")
        self._announced = wait

    def _end_job(self, message: str, protocol: StoreProtocol | None = None) -> None:
        """No exception can reach a thread that waits inside torch, so this shows the error and exits."""
        self._is_ending = True
        try:
            sys.excepthook(CollectiveError, CollectiveError(message), None)
            for stream in (sys.stderr, sys.stdout):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            if protocol is not None:
                threading.Timer(5 * _SECONDS_BETWEEN_POLLS, os._exit, (1,)).start()  # The store may not answer.
                protocol.announce(END, message.partition("\n")[0])
                time.sleep(1.5 * _SECONDS_BETWEEN_POLLS * (self._store_rank == self._rank_info.rank))
        finally:
            os._exit(1)

    def _leave(self, protocol: StoreProtocol) -> None:
        assert self._exit_status is not None
        has_crashed = hasattr(sys, "last_value")
        call = protocol.current_call()
        self._is_ending = call.kind == END and has_crashed
        if has_crashed:
            self._exited = protocol.exit_statuses()
        protocol.announce_exit(self._exit_status)
        if self._store_rank == self._rank_info.rank:
            protocol.close(self._exit_status, seconds=(2 if has_crashed else 5) * _SECONDS_BETWEEN_POLLS)
        else:
            protocol.sign_off()


def _say(text: str) -> None:
    sys.stderr.write(f"paceline: {text}\n")
    sys.stderr.flush()
