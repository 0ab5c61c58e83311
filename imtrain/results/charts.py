"""The report's curves. Every column of log.csv that is not a timing or a count gets one."""

import io
import math
from typing import Any

from imtrain.results.columns import BOOKKEEPING, split_column
from imtrain.system.sizes import ceil_div

TITLES = {
    "loss": "Loss",
    "top1": "Top-1 (%)",
    "top5": "Top-5 (%)",
    "map": "mAP (%)",
    "balanced_top1": "Balanced top-1 (%)",
    "macro_f1": "Macro F1 (%)",
    "micro_f1": "Micro F1 (%)",
    "auc": "AUC (%)",
    "lr": "Learning rate",
}
CHARTS_IN_A_ROW, CHART_INCHES = 3, (3.8, 2.6)
MARKED_POINTS = 30  # Longer curves are plain lines.
STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "axes.formatter.useoffset": False}

LogRows = list[dict[str, float]]


def _charts(history: LogRows, left_out: list[str]) -> dict[str, list[str]]:
    """The columns of each chart: one measure, for training, validation and the averaged weights."""
    charts: dict[str, list[str]] = {title: [] for title in TITLES.values()}
    for column in dict.fromkeys(name for row in history for name, value in row.items() if math.isfinite(value)):
        _, measure = split_column(column)
        if column not in BOOKKEEPING and measure not in left_out:
            title = "Loss terms" if measure.endswith("_loss") else TITLES.get(measure, measure)
            charts.setdefault(title, []).append(column)
    return {title: columns for title, columns in charts.items() if columns}


def _draw(axes: Any, columns: list[str], history: LogRows, best_epoch: int) -> None:
    from matplotlib.ticker import MaxNLocator

    for column in columns:
        rows = [row for row in history if column in row]
        marker = "o" if len(rows) <= MARKED_POINTS else ""
        colour = {"train": "C0", "val": "C1", "ema": "C2"}.get(split_column(column)[0] or "")
        epochs, values = [row["epoch"] + 1 for row in rows], [row[column] for row in rows]
        axes.plot(epochs, values, marker=marker, markersize=3, color=colour, label=column)
    axes.axvline(best_epoch + 1, color="grey", linestyle="--", linewidth=1, label="best.pth")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set_xlabel("epoch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e4e7eb")
    axes.legend(frameon=False, fontsize=8)


def draw_charts(history: LogRows, best_epoch: int, left_out: list[str]) -> str:
    """As one inline SVG, with epochs counted from 1."""
    import matplotlib
    from matplotlib.figure import Figure

    charts = _charts(history, left_out)
    rows, (width, height) = ceil_div(len(charts), CHARTS_IN_A_ROW), CHART_INCHES
    with matplotlib.rc_context(STYLE):
        figure = Figure((CHARTS_IN_A_ROW * width, rows * height))
        # Fixed margins, as laying the figure out by its texts takes as long again as drawing it.
        figure.subplots_adjust(left=0.06, right=0.99, bottom=0.2 / rows, top=1 - 0.12 / rows, wspace=0.25, hspace=0.5)
        for number, (title, columns) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, CHARTS_IN_A_ROW, number)
            axes.set_title(title, loc="left", y=1)
            _draw(axes, columns, history, best_epoch)
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
