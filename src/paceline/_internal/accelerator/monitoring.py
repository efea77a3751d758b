"""The Accelerator's part in measuring a run's speed."""

from __future__ import annotations

from functools import partial
from typing import Any

from paceline._internal.accelerator.tracking import Tracking
from paceline._internal.core.settings.monitoring import PEAK_FLOPS, REPORT_EVERY
from paceline._internal.data.iteration import active_iterations
from paceline._internal.loop.callbacks.check_recorder import is_recording
from paceline._internal.loop.metrics.reporter import Reporter
from paceline._internal.loop.metrics.throughput import Throughput


class Monitoring(Tracking):
    def _set_up_monitoring(self, report_every: int | None, peak_flops: float | None) -> None:
        every = REPORT_EVERY.resolve(report_every).value
        # The trials of `optimize` must see the model as it really runs.
        may_watch = vars(self).get("_optimizations") is None
        self._throughput = Throughput(self._loop, PEAK_FLOPS.resolve(peak_flops).value, may_watch)
        if every and not is_recording():
            self._reporter = Reporter(self._throughput, every, partial(getattr, self, "project_dir"), self._log_report)
            self._loop.callbacks.add(self._reporter)

    def throughput(self) -> dict[str, Any]:
        """How fast the optimizer steps since the last call have been. Call it on all ranks.

        Evaluations and saves are left out. It does not wait for the device: a step that a GPU has yet to finish counts
        towards the next call.

        Returns:
            A dict that is the same on every rank, with `samples_per_second` and `tokens_per_second` of all ranks
            together, `step_seconds`, `data_wait_fraction` of the rank that waits most for its loader, `slowest_rank`,
            `peak_memory_bytes` of the fullest device, and `mfu`. What cannot be known is `None`.

        Example:
            ```python
            import torch
            from paceline import Accelerator

            accelerator = Accelerator()
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.AdamW(model.parameters())
            loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8)
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            for batch in loader:
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            accelerator.print(accelerator.throughput()["samples_per_second"])
            ```
        """
        active_iterations.join_collective()
        return throughput_of(self).read("script").figures

    def _log_report(self, values: dict[str, Any], step: int) -> None:
        self._tracking.log_beside_script(values, step)


def throughput_of(accelerator: Monitoring) -> Throughput:
    if "_throughput" not in vars(accelerator):  # Pickles of version 0.1 lack it.
        accelerator._set_up_monitoring(0, None)
    return accelerator._throughput


def reporter_of(accelerator: Monitoring) -> Reporter | None:
    return vars(accelerator).get("_reporter")
