"""Settings of the reports on a run's speed."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.settings.parsers import integer, number
from paceline._internal.core.settings.setting import Setting


def _flops(value: Any) -> float:
    try:
        return number(1e6)(value)
    except ValueError:
        raise ValueError("a number of operations a second, such as 989e12 for 989 TFLOPS") from None


REPORT_EVERY = Setting(
    "report_every",
    integer(0),
    0,
    "Print the loss and the throughput after every so many optimizer steps, and record them for `paceline report`.",
    env="PACELINE_REPORT_EVERY",
)
PEAK_FLOPS: Setting[float | None] = Setting(
    "peak_flops",
    _flops,
    None,
    "One device's peak operations a second, such as 989e12, for the MFU. Default: from a table of GPUs.",
    env="PACELINE_PEAK_FLOPS",
)
