"""The page: one file with no script, which loads nothing. All text from the record is escaped."""

from __future__ import annotations

from datetime import datetime, timezone
from html import escape
from pathlib import Path

import numpy as np

from paceline._internal.cli.report.charts import Chart, Format, amount
from paceline._internal.cli.report.run import Event, Run
from paceline._internal.loop.metrics.summary import duration

_MOST_BARS, _MOST_EVENTS, _MOST_EARLIER_LINES = 16, 200, 50
_MEASURES: dict[str, tuple[str, Format]] = {
    "samples_per_second": ("Samples a second", amount),
    "tokens_per_second": ("Tokens a second", amount),
    "step_seconds": ("Step time", duration),
    "data_wait_fraction": ("Wait for data", lambda share: f"{100 * share:.3g}%"),
    "mfu": ("Model FLOPs utilisation", lambda share: f"{100 * share:.3g}%"),
    "peak_memory_bytes": ("Peak memory", lambda size: f"{size / 1e9:.3g} GB"),
}
_MARKS = {"save": "Save", "restart": "Restart", "stall": "Stall"}
_PARTS = {"data": "Waiting for data", "compute": "Forward pass and optimizer", "rest": "Backward pass and other ranks"}


def render(run: Run, name: str) -> str:
    steps = [each.step for each in run.events] + run.column("step").tolist()
    steps += [run.column("step", each[-1:])[0] for each in run.repeated]
    span = min(steps), max(steps)
    sections = [_figures(run), _findings(run), _loss(run, span), _measures(run, span), _ranks(run, span), _events(run)]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(name)} · Paceline</title>"
        f"<style>{Path(__file__).with_name('page.css').read_text(encoding='utf-8')}</style></head>"
        f"<body><main>\n{_header(run, name)}\n" + "\n".join(filter(None, sections)) + "\n</main></body></html>\n"
    )


def _header(run: Run, name: str) -> str:
    times = [each.time for each in run.events] + run.column("time").tolist()
    facts = [f"{run.processes:,} process{'es' * (run.processes != 1)} on {run.device}"] * bool(run.processes)
    facts.append(f"{_date(min(times))} to {_date(max(times))} UTC")
    for kind in _MARKS:
        if count := sum(each.kind == kind for each in run.events):
            facts.append(f"{count:,} {kind}{'s' * (count > 1)}")
    if run.unread:
        facts.append(f"{run.unread:,} damaged line{'s' * (run.unread > 1)} left out")
    return f"<header><h1>{escape(name)}</h1><p>{escape(' · '.join(facts))}</p></header>"


def _figures(run: Run) -> str:
    if not run.kept:
        return "<section><p>The run has made no report since it last started.</p></section>"
    steps, losses, failed = run.column("step"), run.column("loss"), run.failed_steps()
    tiles = [("Steps", f"{steps[-1]:,.0f}")]
    if failed.size and failed[-1] == steps[-1]:
        tiles.append(("Last loss", "not finite"))
    elif np.isfinite(losses).any():
        tiles.append(("Last loss", f"{losses[np.isfinite(losses)][-1]:.4g}"))
    for field, (title, label) in _MEASURES.items():
        if np.isfinite(values := run.column(field)).any():
            value = np.nanmax(values) if field == "peak_memory_bytes" else np.nanmedian(values)
            tiles.append(("MFU" if field == "mfu" else title, label(float(value))))
    cells = "".join(f"<div><dt>{title}</dt><dd>{escape(value)}</dd></div>" for title, value in tiles)
    return f'<dl>{cells}</dl><p class="note">Rates and shares are medians over the reports.</p>'


def _findings(run: Run) -> str:
    found = [(each.step, each.text) for each in run.events if each.kind == "warning"][-4:]
    if (failed := run.failed_steps()).size:
        found.append((int(failed[0]), f"The loss is NaN or infinite, in {failed.size:,} of {len(run.kept):,} reports."))
    return "".join(f'<p class="finding"><b>Step {step:,}.</b> {escape(text)}</p>' for step, text in sorted(found))


def _loss(run: Run, span: tuple[float, float]) -> str:
    losses, failed, chart = run.column("loss"), run.failed_steps(), Chart(*span, 1060, 290)
    earlier = [(run.column("step", each), run.column("loss", each)) for each in run.repeated[-_MOST_EARLIER_LINES:]]
    if np.isfinite(losses).any():
        chart.losses(run.column("step"), losses, earlier)
    elif not failed.size:
        return ""
    chart.flag(failed)
    keys = {kind: label for kind, label in _MARKS.items() if any(each.kind == kind for each in run.events)}
    keys |= {"earlier": "Before a restart"} if earlier else {}
    keys |= {"failed": "NaN or infinite"} if failed.size else {}
    return _section("Loss", chart.svg("Loss", run.events), keys)


def _measures(run: Run, span: tuple[float, float]) -> str:
    sections = []
    for field, (title, label) in _MEASURES.items():
        if np.isfinite(values := run.column(field)).any():
            chart = Chart(*span, 500, 190)
            chart.lines(run.column("step"), values, label)
            sections.append(_section(title, chart.svg(title, run.events)))
    return f'<div class="pairs">{"".join(sections)}</div>'


def _ranks(run: Run, span: tuple[float, float]) -> str:
    starts = [each.step for each in run.events if each.kind in ("start", "restart")]
    is_timed = run.column("step_seconds") > 0
    is_latest = is_timed & (run.column("step") > (starts[-1] if starts else -1))
    reports = np.array(run.kept, np.int64)[is_latest if is_latest.any() else is_timed]
    data, compute = run.rank_seconds(reports)
    if not data.size:
        return ""
    own = data + compute
    step = max(float(run.column("step_seconds", reports.tolist()).mean()), own.max())
    order, note = np.argsort(-own, kind="stable"), "A mean step since the last start."
    shown = list(range(len(own)))
    if len(own) > _MOST_BARS:
        shown = [*order[: _MOST_BARS - 2], order[len(own) // 2], order[-1]]
        note += f" Of {len(own):,} ranks, these are the {_MOST_BARS - 2} slowest, the median and the fastest."
    rows = []
    for rank in shown:
        parts = dict(zip(_PARTS, (data[rank], compute[rank], step - own[rank]), strict=True))
        bar = "".join(f'<i class="{kind}" style="width:{100 * each / step:.2f}%"></i>' for kind, each in parts.items())
        cells = "".join(f"<td>{duration(each)}</td>" for each in parts.values())
        rows.append(f'<tr><th>Rank {rank}</th><td class="bar"><div>{bar}</div></td>{cells}</tr>')
    head = "<tr><th></th><th></th><th>Data</th><th>Compute</th><th>The rest</th></tr>"
    page = _section("Each rank's step", f'<table class="ranks">{head}{"".join(rows)}</table>', _PARTS, note)
    if len(own) > 1:
        chart = Chart(*span, 1060, 48 + min(256, 20 * len(own)))
        chart.ranks(run)
        note = "The deeper the colour, the more of a step that rank is later than a typical one."
        keys = {"data": "Late for its data", "compute": "Late in computing"}
        page += _section("Who keeps the others waiting", chart.svg("Late ranks", run.events), keys, note)
    return page


def _events(run: Run) -> str:
    groups: list[list[Event]] = []
    for event in run.events:
        if groups and event.kind == groups[-1][-1].kind == "save":
            groups[-1].append(event)
        else:
            groups.append([event])
    rows = []
    for group in groups[-_MOST_EVENTS:]:
        kind, step, time, text = group[-1]
        if len(group) > 1:
            text = f"{len(group):,} saves from step {group[0].step:,} on. The last: {text}"
        details = f"<pre>{escape(text)}</pre>" if kind == "stall" else escape(text)
        rows.append(
            f'<tr><td>{step:,}</td><td>{_date(time)}</td><td><i class="key {kind}"></i>{kind.capitalize()}</td>'
            f"<td>{details}</td></tr>"
        )
    head = "<tr><th>Step</th><th>Time (UTC)</th><th>Event</th><th></th></tr>"
    note = f"The last {_MOST_EVENTS} of {len(groups):,}." * (len(groups) > _MOST_EVENTS)
    return _section("Events", f'<table class="events">{head}{"".join(rows)}</table>', note=note) if rows else ""


def _section(title: str, body: str, keys: dict[str, str] | None = None, note: str = "") -> str:
    legend = "".join(f'<span><i class="key {kind}"></i>{label}</span>' for kind, label in (keys or {}).items())
    note = note and f'<p class="note">{note}</p>'
    return f'<section><div class="top"><h2>{title}</h2>{legend}</div>{body}{note}</section>'


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M}"
