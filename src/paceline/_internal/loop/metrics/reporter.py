"""`report_every`: one line on the screen, the same for the trackers, and an entry in the run's record."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from paceline._internal.core.callback import StepEvent
from paceline._internal.core.run_record import RECORD_FILE, append_entry
from paceline._internal.core.torch_private.untraced import untraced
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.metrics.devices import device_name
from paceline._internal.loop.metrics.summary import duration
from paceline._internal.loop.metrics.throughput import Reading, Throughput
from paceline._internal.runtime import process
from paceline._internal.runtime.watchdog.watchdog import stall_listeners


class Reporter(InternalCallback):
    """It keeps a step count of its own, which is equal on all ranks, so they need not agree that a report is due.

    Attributes:
        folder: Gives the run's folder, or None.
        log: Sends values and their step to the trackers.
        is_driven: A Trainer says what the losses are and when a step ends, since it counts both in its own way.
    """

    is_driven = False

    def __init__(
        self, throughput: Throughput, every: int, folder: Callable[[], Any], log: Callable[[dict[str, Any], int], None]
    ) -> None:
        self.throughput, self._every, self.folder, self.log = throughput, every, folder, log
        self._loop, self._warnings = throughput.loop, process.Warnings()
        self._step = 0
        self._loop_step: int | None = None
        self._last_save: int | None = None
        self._recorded_warnings: set[str] = set()
        throughput.meter.take("reports")

    def begin(self, step: int) -> None:
        """Training starts, or starts again, after this step."""
        self._step, self._last_save, context = step, None, self._loop.strategy.process
        self.throughput.count_flops()
        stall_listeners.add(self)
        self._record("start", processes=context.world.size, device=device_name(context.device))

    @untraced
    def on_before_backward(self, loss: torch.Tensor) -> None:
        current = self._loop.policy.training_iteration()
        if not self.is_driven and not (current is not None and current.info.is_padding):
            self.throughput.meter.note_loss(loss)

    @untraced
    def on_step_end(self, step: StepEvent) -> None:
        if self.is_driven:
            return
        if self._loop_step != step.number - 1:  # The first step, or the first after a checkpoint was loaded.
            self.begin(step.number - 1)
        self._loop_step = step.number
        if self._loop.is_joined:
            self._warnings.once("joined", "Inside join_uneven_inputs the ranks take different steps, so none reports.")
        else:
            self.end_step(self._step + 1)

    def end_step(self, step: int) -> None:
        self._step = step
        if step % self._every == 0:
            self._report(self.throughput.read("reports"))

    def before_save(self, place: str, may_wait: bool) -> None:
        if self in stall_listeners and self._last_save != self._step:
            self._last_save = self._step
            self._record("save", place=place)

    def on_stall(self, report: str) -> None:
        """Called on another thread, on whichever rank has made the report."""
        self._record("stall", text=report)

    def _report(self, reading: Reading) -> None:
        ranks = reading.ranks
        losses = sum(each.losses for each in ranks)
        values = {"loss": sum(each.loss for each in ranks) / losses if losses else None} | reading.figures
        if not losses and not reading.times:
            return  # The device has finished no step since the last report.
        known = {name: value for name, value in values.items() if value is not None}
        if self._loop.strategy.process.world.rank == 0:
            print(f"step {self._step}: {_describe(known, len(ranks))}", file=sys.stderr, flush=True)
            self._record_report(reading, known)
        # On every rank, as Trainer logs: a callback's `on_log` may communicate.
        self.log({f"throughput/{name}": value for name, value in known.items()}, self._step)

    def _record_report(self, reading: Reading, known: dict[str, Any]) -> None:
        times = [reading.times.get(rank) for rank in range(len(reading.ranks))]
        by_rank = {
            f"{part}_ms": [each and float(f"{1000 * getattr(each, part):.4g}") for each in times]
            for part in ("data", "compute")
        }
        self._record("report", **known, steps=reading.ranks[0].steps, **by_rank)
        for kind in sorted(reading.warnings.keys() - self._recorded_warnings):
            self._recorded_warnings.add(kind)
            self._record("warning", text=reading.warnings[kind])

    def _record(self, kind: str, **fields: Any) -> None:
        folder = self.folder()
        if folder is None or not (kind == "stall" or self._loop.strategy.process.world.rank == 0):
            return
        if "://" in str(folder):
            self._warnings.once("url", f"`paceline report` needs a record on a disk, and {folder} is a URL.")
            return
        try:
            append_entry(Path(folder, RECORD_FILE), kind, self._step, **fields)
        except OSError as error:
            self._warnings.once("write", f"The run's record cannot be written: {error}. Training goes on.")


def _describe(values: dict[str, Any], processes: int) -> str:
    parts: dict[str, Callable[[Any], str]] = {
        "loss": "loss {:.4g}".format,
        "samples_per_second": lambda rate: f"{_amount(rate)} samples/s",
        "tokens_per_second": lambda rate: f"{_amount(rate)} tokens/s",
        "step_seconds": lambda seconds: f"{duration(seconds)}/step",
        "data_wait_fraction": "data wait {:.0%}".format,
        "slowest_rank": lambda rank: f"slowest rank {rank}" * (processes > 1),
        "peak_memory_bytes": lambda size: f"peak memory {size / 1e9:.2f} GB",
        "mfu": "MFU {:.1%}".format,
    }
    return " | ".join(filter(None, (parts[name](value) for name, value in values.items())))


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
