"""The report's curves, as inline SVG. Every column of log.csv that is not a timing or a count gets one."""

import itertools
import math
from collections.abc import Sequence
from html import escape

import numpy as np

from imtrain.results.columns import BOOKKEEPING, split_column

COLOURS = ("#1f66c1", "#d9620f", "#2a8a4a", "#8a4fbf", "#b3261e", "#59636e")
TITLES = {"loss": "Loss", "top1": "Top-1 (%)", "top5": "Top-5 (%)", "lr": "Learning rate"}

History = list[dict[str, float]]


def draw_charts(history: History) -> str:
    """One chart for each measure, with a curve for training, validation and the averaged weights."""
    groups: dict[str, list[str]] = {title: [] for title in TITLES.values()}
    for column in dict.fromkeys(name for row in history for name in row if name not in BOOKKEEPING):
        _, measure = split_column(column)
        title = "Loss terms" if measure.endswith("_loss") else TITLES.get(measure, measure)
        groups.setdefault(title, []).append(column)
    return "".join(_chart(title, columns, history) for title, columns in groups.items())


def _chart(title: str, columns: Sequence[str], history: History) -> str:
    curves = {c: [(r["epoch"], r[c]) for r in history if math.isfinite(r.get(c, math.nan))] for c in columns}
    curves = {name: points for name, points in curves.items() if points}
    if not curves:
        return ""
    epochs, values = zip(*(point for points in curves.values() for point in points), strict=True)
    first, last, low, high = min(epochs), max(epochs), min(0, *values), max(0, *values)

    def x(epoch: float) -> float:
        return round(52 + 278 * (epoch - first) / (last - first or 1), 1)

    def y(value: float) -> float:
        return round(180 - 170 * (value - low) / (high - low or 1), 1)

    parts = [
        f'<path d="M52 {y(v)}H330" stroke="#e4e7eb"/><text x="46" y="{y(v) + 4}" text-anchor="end">{v:.3g}</text>'
        for v in np.unique(np.linspace(low, high, 5))
    ]
    ticks = np.unique(np.linspace(first, last, 6).round())
    parts += [f'<text x="{x(epoch)}" y="196" text-anchor="middle">{epoch:.0f}</text>' for epoch in ticks]
    parts.append('<text x="190" y="211" text-anchor="middle">epoch</text>')
    legend = ""
    for colour, (name, points) in zip(itertools.cycle(COLOURS), curves.items(), strict=False):
        path = " ".join(f"{x(epoch)},{y(value)}" for epoch, value in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        last_epoch, last_value = points[-1]
        parts.append(f'<circle cx="{x(last_epoch)}" cy="{y(last_value)}" r="3" fill="{colour}"/>')
        legend += f' <span style="color:{colour}">{escape(name)}</span>'
    drawing = f'<svg width="340" height="216">{"".join(parts)}</svg>'
    return f"<figure><div>{escape(title)}</div><small>{legend}</small><br>{drawing}</figure>"
