"""Charts as SVG. Each has a bounded number of shapes, however long the run and however many its ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape

import numpy as np

from paceline._internal.cli.report.run import Event, Numbers, Run
from paceline._internal.loop.metrics.summary import duration

Format = Callable[[float], str]
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 24, 14, 34
_MOST_ROWS, _MOST_COLUMNS = 32, 100


def amount(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1000 * size > abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


class Chart:
    """Steps run from left to right."""

    def __init__(self, first: float, last: float, width: int, height: int) -> None:
        self._first, self._last, self._width, self._height = first, max(last, first + 1), width, height
        self._floor = height - _BOTTOM
        self._shapes: list[str] = []

    def lines(
        self, steps: Numbers, values: Numbers, label: Format, earlier: Sequence[tuple[Numbers, Numbers]] = ()
    ) -> None:
        """A rate's axis begins at zero."""
        self._plot(steps, values, label, earlier, min(0.0, np.nanmin(values)), float(np.nanmax(values)))

    def losses(self, steps: Numbers, values: Numbers, earlier: Sequence[tuple[Numbers, Numbers]]) -> None:
        """The axis is logarithmic where a spike, or the first steps, would flatten the rest."""
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        if low > 0 and high > 30 * low:
            logs = [(x, np.log10(np.maximum(y, low))) for x, y in earlier]
            bounds = math.floor(math.log10(low)), math.ceil(math.log10(high))
            self._plot(steps, np.log10(values), lambda power: amount(10.0**power), logs, *bounds, least_tick=1)
        else:
            self._plot(steps, values, amount, earlier, low, high)

    def ranks(self, run: Run) -> None:
        """By how much of a step each rank is later than a typical one. A row of several shows its slowest."""
        steps, reports, seconds = run.column("step"), np.array(run.kept), run.column("step_seconds")
        columns = [
            (part, run.rank_seconds(reports[part]))
            for part in np.array_split(np.arange(len(steps)), min(len(steps), _MOST_COLUMNS))
        ]
        count = max(1, *(times.shape[1] for _, times in columns))
        per_row = math.ceil(count / _MOST_ROWS)
        rows = math.ceil(count / per_row)
        height, left = (self._floor - _TOP) / rows, self._x(self._first)
        for row in range(0, rows, math.ceil(rows / 8)):
            self._text(_LEFT - 8, _TOP + (row + 0.5) * height + 4, f"rank {row * per_row}", "end")
        for part, times in columns:
            right, known = self._x(steps[part[-1]]), seconds[part][seconds[part] > 0]
            if times.size and known.size:
                filled = math.ceil(times.shape[1] / per_row) * height
                self._box("ground", left, _TOP, right - left, filled)
                own = times.sum(0)
                late, late_data = own - _typical(own), times[0] - _typical(times[0])
                for start in range(0, len(own), per_row):
                    rank = start + int(late[start : start + per_row].argmax())
                    if (share := late[rank] / known.mean()) >= 0.03:
                        cause = "data" if late_data[rank] > late[rank] / 2 else "compute"
                        tip = f"Rank {rank}, to step {steps[part[-1]]:,.0f}: {duration(late[rank])} late ({cause})"
                        top = _TOP + start // per_row * height
                        self._box(cause, left, top, right - left, height, min(1.0, 0.1 + 2.5 * share), tip)
            left = right

    def flag(self, steps: Numbers) -> None:
        for x in np.unique(np.round(self._x(steps))):
            self._box("failed", x - 1, _TOP - 10, 2, 8)

    def svg(self, title: str, events: Iterable[Event]) -> str:
        for step in _ticks(self._first, self._last, self._width // 110, 1):
            if self._first <= step <= self._last:
                self._text(self._x(step), self._height - 6, amount(step) if step >= 1e4 else f"{step:,.0f}", "middle")
        # Marks that would lie on one another are drawn once.
        for (kind, _), event in {(each.kind, self._x(each.step) // 3): each for each in events}.items():
            x, tip = self._x(event.step), f"<title>{kind.capitalize()} at step {event.step:,}</title>"
            if kind == "save":
                self._shapes.append(f'<path class="save" d="M{x:.1f} {self._floor + 3}l4 8h-8z">{tip}</path>')
            elif kind in ("restart", "stall"):
                self._shapes.append(f'<path class="{kind}" d="M{x:.1f} {_TOP}V{self._floor}">{tip}</path>')
        size = f"0 0 {self._width} {self._height}"
        return f'<svg viewBox="{size}" role="img" aria-label="{escape(title)}">{"".join(self._shapes)}</svg>'

    def _plot(
        self,
        steps: Numbers,
        values: Numbers,
        label: Format,
        earlier: Sequence[tuple[Numbers, Numbers]],
        low: float,
        high: float,
        least_tick: float = 0,
    ) -> None:
        ticks = _ticks(low, max(high, low + (abs(low) * 1e-3 or float(high == low))), 5, least_tick)

        def y(value: Numbers | float) -> Numbers:
            share = np.clip((value - ticks[0]) / (ticks[-1] - ticks[0]), 0, 1)
            return np.asarray(self._floor - share * (self._floor - _TOP))

        for tick in ticks:
            self._shapes.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{self._width - _RIGHT}"/>')
            self._text(_LEFT - 8, float(y(tick)) + 4, label(tick), "end")
        for old_steps, old_values in earlier:
            x, means, _, _ = self._by_pixel(old_steps, old_values)
            self._shapes.append(f'<path class="earlier" d="{_path(x, y(means))}"/>')
        x, means, lows, highs = self._by_pixel(steps, values)
        band = "".join(f"M{a:.1f} {b:.1f}V{c:.1f}" for a, b, c in zip(x, y(lows), y(highs), strict=True) if b - c > 1)
        self._shapes.append(f'<path class="band" d="{band}"/><path class="line" d="{_path(x, y(means))}"/>')

    def _by_pixel(self, steps: Numbers, values: Numbers) -> tuple[Numbers, Numbers, Numbers, Numbers]:
        """For every two pixels their place, and the mean, the least and the greatest of their values."""
        x, is_known = self._x(steps), np.isfinite(values)
        starts = np.unique(x // 2, return_index=True)[1]
        counts = np.add.reduceat(is_known.astype(float), starts)
        means = np.add.reduceat(np.where(is_known, values, 0), starts) / np.where(counts, counts, np.nan)
        return x[starts], means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)

    def _x(self, step: Numbers | float) -> Numbers:
        share = np.clip((step - self._first) / (self._last - self._first), 0, 1)
        return np.asarray(_LEFT + share * (self._width - _LEFT - _RIGHT))

    def _text(self, x: Numbers | float, y: float, text: str, anchor: str) -> None:
        self._shapes.append(f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>')

    def _box(
        self, kind: str, x: Numbers, y: float, width: Numbers | float, height: float, opacity: float = 1, tip: str = ""
    ) -> None:
        place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" opacity="{opacity:.2f}"'
        self._shapes.append(f'<rect class="{kind}" {place}>{tip and f"<title>{escape(tip)}</title>"}</rect>')


def _typical(values: Numbers) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _ticks(low: float, high: float, most: int, least: float) -> list[float]:
    """Round numbers that enclose the range."""
    wanted = max((high - low) / most, least, 1e-300)
    unit = 10.0 ** math.floor(math.log10(wanted))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= wanted)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _path(x: Numbers, y: Numbers) -> str:
    """The line breaks where a value is missing. Its round ends make a dot of a value that stands alone."""
    parts, is_drawing = [], False
    for a, b in zip(x, y, strict=True):
        if not math.isnan(b):
            parts.append(f"L{a:.1f} {b:.1f}" if is_drawing else f"M{a:.1f} {b:.1f}h0")
        is_drawing = not math.isnan(b)
    return "".join(parts)
