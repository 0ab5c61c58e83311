"""The building blocks of report.html: the page, tables, curves and thumbnails of misclassified images."""

import base64
import contextlib
import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from imtrain.data.decode import UnreadableImageError, full_box
from imtrain.data.formats import to_pillow
from imtrain.data.readers.split import Split
from imtrain.data.transforms import max_reduction
from imtrain.metrics import TIMES_AND_COUNTS, Metrics, split_column
from imtrain.results.evaluation import Evaluation
from imtrain.system.sizes import ceil_div

STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #1c2128; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { overflow-wrap: anywhere } h2 { margin-top: 1.6em } small { color: #59636e }
.row { display: flex; flex-wrap: wrap; gap: 1em 2em } .row b { display: block; font-size: 1.7em }
.scroll { max-height: 32em; overflow: auto; display: inline-block; max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #e4e7eb }
td.name, th.name { text-align: left; max-width: 24em; overflow-wrap: anywhere }
thead th { position: sticky; top: 0; background: white }
.matrix td { text-align: center; padding: .4em .5em; min-width: 1.6em }
.matrix thead th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; max-height: 10em; position: static }
figure { margin: 0 } svg { max-width: 100%; height: auto }
.note { background: #fff6dd; padding: .6em 1em } code { overflow-wrap: anywhere }
.mistake { width: 160px; font-size: 13px; overflow-wrap: anywhere }
.mistake img { width: 160px; height: 160px; object-fit: contain; background: #f3f4f6 }
"""
CHART_TITLES = {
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
CHARTS_PER_ROW, CHART_INCHES = 3, (3.8, 2.6)
MAX_MARKED_POINTS = 30  # Longer curves are plain lines.
CHART_RC: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "axes.formatter.useoffset": False}
MISTAKES_SHOWN, THUMBNAIL_SIZE = 24, 160


def page(title: str, sections: list[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = "\n".join([f"<h1>{escape(title)}</h1>", *sections])
    return f'<!doctype html>\n<html lang="en">{head}<style>{STYLE}</style>\n{body}</html>\n'


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> str:
    """The first `text_columns` columns are aligned left, and the others right."""

    def line(tag: str, cells: Sequence[object]) -> str:
        texts = "".join(f'<{tag} class="name">{escape(str(cell))}</{tag}>' for cell in cells[:text_columns])
        numbers = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells[text_columns:])
        return f"<tr>{texts}{numbers}"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table><thead>{line("th", header)}</thead><tbody>{body}</tbody></table></div>'


def tiles(cells: Iterable[str]) -> str:
    """A row of headline numbers. The cells are HTML."""
    return '<div class="row">' + "".join(f"<div>{cell}</div>" for cell in cells) + "</div>"


def _chart_columns(log_rows: list[Metrics], hidden: list[str]) -> dict[str, list[str]]:
    """Group the columns of log.csv by chart title. A chart has one metric for training, validation and the EMA."""
    charts: dict[str, list[str]] = {title: [] for title in CHART_TITLES.values()}
    for column in dict.fromkeys(name for row in log_rows for name, value in row.items() if math.isfinite(value)):
        _, metric = split_column(column)
        if column not in TIMES_AND_COUNTS and metric not in hidden:
            title = "Loss terms" if metric.endswith("_loss") else CHART_TITLES.get(metric, metric)
            charts.setdefault(title, []).append(column)
    return {title: columns for title, columns in charts.items() if columns}


def _plot(axes: Any, columns: list[str], log_rows: list[Metrics], best_epoch: int) -> None:
    from matplotlib.ticker import MaxNLocator

    for column in columns:
        rows = [row for row in log_rows if column in row]
        marker = "o" if len(rows) <= MAX_MARKED_POINTS else ""
        color = {"train": "C0", "val": "C1", "ema": "C2"}.get(split_column(column)[0] or "")
        epochs, values = [row["epoch"] + 1 for row in rows], [row[column] for row in rows]
        axes.plot(epochs, values, marker=marker, markersize=3, color=color, label=column)
    axes.axvline(best_epoch + 1, color="grey", linestyle="--", linewidth=1, label="best.pth")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set_xlabel("epoch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e4e7eb")
    axes.legend(frameon=False, fontsize=8)


def curves(log_rows: list[Metrics], best_epoch: int, hidden: list[str]) -> str:
    """Plot log.csv as one inline SVG, except for the `hidden` metrics. Epochs are counted from 1."""
    import matplotlib
    from matplotlib.figure import Figure

    charts = _chart_columns(log_rows, hidden)
    rows, (width, height) = ceil_div(len(charts), CHARTS_PER_ROW), CHART_INCHES
    svg = io.StringIO()
    with matplotlib.rc_context(CHART_RC):
        figure = Figure((CHARTS_PER_ROW * width, rows * height))
        # The margins are fixed, because automatic layout would double the time.
        figure.subplots_adjust(left=0.06, right=0.99, bottom=0.2 / rows, top=1 - 0.12 / rows, wspace=0.25, hspace=0.5)
        for number, (title, columns) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, CHARTS_PER_ROW, number)
            axes.set_title(title, loc="left", y=1)
            _plot(axes, columns, log_rows, best_epoch)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


class Mistake(NamedTuple):
    """A misclassified image. doubted.json stores these as lists."""

    confidence: float
    name: str
    label: str
    phrase: str
    """Such as "predicted as"."""
    predicted: str
    thumbnail: str
    """A JPEG in base 64."""


def _thumbnail(split: Split, index: int) -> str:
    with contextlib.suppress(UnreadableImageError):  # The file may have gone since it was evaluated.
        picture = split.open(index)
        shrink = max_reduction(max(picture.height, picture.width), THUMBNAIL_SIZE)
        image = to_pillow(picture.region(full_box(picture), shrink))
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(encoded := io.BytesIO(), "JPEG", quality=85)
        return base64.b64encode(encoded.getvalue()).decode()
    return ""


def most_confident_mistakes(evaluation: Evaluation, classes: list[str]) -> list[Mistake]:
    outputs, split, task = evaluation.outputs, evaluation.split, evaluation.task
    confidence = task.error_confidence(outputs)
    is_wrong = (outputs.labels != outputs.predicted).reshape(evaluation.count, -1).any(1)
    wrong = np.flatnonzero(is_wrong & np.isfinite(outputs.loss))
    mistakes = []
    for row in wrong[np.argsort(-confidence[wrong], kind="stable")][:MISTAKES_SHOWN]:
        index, label = outputs.indices[row], ", ".join(task.label_names(outputs.labels[row], classes)) or "none"
        phrase, predicted = task.describe_error(outputs, row, classes)
        thumbnail = _thumbnail(split, index)
        mistakes.append(Mistake(float(confidence[row]), split.name(index), label, phrase, predicted, thumbnail))
    return mistakes


def mistake_cards(mistakes: Iterable[Mistake]) -> str:
    def card(each: Mistake) -> str:
        image = f'<img alt="" src="data:image/jpeg;base64,{escape(each.thumbnail)}">' if each.thumbnail else ""
        return (
            f'<figure class="mistake">{image}<figcaption>label: <strong>{escape(each.label)}</strong><br>'
            f"{escape(each.phrase)} <strong>{escape(each.predicted)}</strong> ({100 * each.confidence:.1f}%)<br>"
            f"<small>{escape(each.name)}</small></figcaption></figure>"
        )

    return f'<div class="row">{"".join(map(card, mistakes)) or "There are none."}</div>'
