"""Write a run's results: result.json, split.csv, left_out.csv and the self-contained report.html."""

import base64
import contextlib
import io
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imtrain.config.options import Options
from imtrain.data.decode import UnreadableImageError, full_box
from imtrain.data.formats import to_pillow
from imtrain.data.readers.load import MAX_HASHED_IMAGES, DataSplits
from imtrain.data.readers.split import Split
from imtrain.data.transforms import max_reduction
from imtrain.data.workers import WorkerPool
from imtrain.metrics import (
    NO_PREDICTION,
    TIMES_AND_COUNTS,
    Metrics,
    Outputs,
    average_precisions,
    class_metrics,
    format_metric,
    split_column,
)
from imtrain.results.evaluation import Evaluation, Results
from imtrain.results.messages import diagnose
from imtrain.results.run_dir import LEFT_OUT, REPORT, RESULT, SPLIT, RunDir
from imtrain.system.files import write_columns, write_json, write_text
from imtrain.system.hardware import worker_count
from imtrain.system.sizes import ceil_div

log = logging.getLogger("imtrain")

MAX_MATRIX_CLASSES = 20  # With more classes, a list of the most confused pairs replaces the confusion matrix.
CONFUSED_PAIRS_SHOWN = 30
BACKGROUND_WRITE_ROWS = 20_000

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


def write_results(run_dir: RunDir, results: Results, opt: Options, data: DataSplits) -> None:
    """Write result.json and report.html, and log what the metrics hide."""
    write_json(run_dir / RESULT, results.to_dict())
    findings = diagnose(results.reported, opt, data)
    for line in findings:
        log.info("%s", line)
    try:
        title = f"{run_dir.path.name}: {Path(opt.arch).name}"
        write_text(run_dir / REPORT, html_page(title, _sections(results, findings, opt)))
        log.info("Report: %s", run_dir / REPORT)
    except Exception as error:  # The metrics and checkpoints are already saved, so the run still succeeds.
        log.warning("The report could not be written: %s", error)


def _sections(results: Results, findings: list[str], opt: Options) -> list[str]:
    evaluation = results.reported
    task, outputs, classes = evaluation.task, evaluation.outputs, _readable_names(evaluation.split.classes)
    sections = [f"<p>{_introduction(results, opt.best_metric)}</p>", _metric_tiles(evaluation, opt.best_metric)]
    if findings:
        sections.append(f'<p class="note">{escape(" ".join(findings))}</p>')
    if results.test:
        sections += ["<h2>On the test split</h2>", _metric_tiles(results.test, opt.best_metric)]
    if results.log_rows:
        hidden = [name for name in task.metrics if name not in task.shown_metrics(len(classes))]
        sections += ["<h2>Curves</h2>", _curves(results.log_rows, results.best_epoch, hidden)]
    by_class = class_metrics(outputs, len(classes))
    shown = np.flatnonzero(~np.isnan(by_class.f1))  # The classes that have images or were predicted.
    sections.append(_class_table(evaluation, classes, shown))
    if "top1" in task.metrics:
        sections.append(_confusions(outputs, classes, shown))
    mistakes = most_confident_mistakes(evaluation, classes)
    return [*sections, "<h2>Most confident mistakes</h2>", mistake_cards(mistakes), _options_table(opt)]


def _readable_names(classes: list[str]) -> list[str]:
    """Add words to ImageNet's WordNet ids."""
    if len(classes) != 1000 or classes[0] != "n01440764":
        return classes
    from timm.data import ImageNetInfo

    words = ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)
    return [f"{words[name].split(',')[0]} ({name})" if name in words else name for name in classes]  # type: ignore


def _introduction(results: Results, best_metric: str) -> str:
    if results.is_on_training_images:
        return "<b>These are the training images, which the model has already seen.</b>"
    if not results.best:
        return "Metrics on the validation images."
    epochs = int(results.log_rows[-1]["epoch"]) + 1
    return (
        f"This page describes <b>best.pth</b>, from epoch {results.best_epoch + 1} of {epochs}. It was selected by "
        f"{escape(best_metric)} on these validation images, so that metric is slightly optimistic."
    )


def _metric_tiles(evaluation: Evaluation, best_metric: str) -> str:
    task, cells = evaluation.task, []
    for name in task.shown_metrics(len(evaluation.split.classes)):
        if name == "loss" or not math.isnan(evaluation.metrics[name]):
            bounds = task.confidence_interval(name, evaluation.outputs) if name in ("top1", best_metric) else None
            note = f"<br><small>95%: {' to '.join(format_metric(name, x) for x in bounds)}</small>" if bounds else ""
            cells.append(f"<b>{format_metric(name, evaluation.metrics[name])}</b>{escape(name)}{note}")
    cells.append(f"<b>{evaluation.count:,}</b>images")
    if evaluation.skipped:
        cells.append(f"<b>{evaluation.skipped:,}</b>skipped as unreadable")
    return html_tiles(cells)


def _class_table(evaluation: Evaluation, classes: list[str], shown: np.ndarray) -> str:
    images, precision, recall, f1 = class_metrics(evaluation.outputs, len(classes))
    columns = {"Precision (%)": precision, "Recall (%)": recall, "F1 (%)": f1}
    if "map" in evaluation.metrics:
        columns["Average precision (%)"] = average_precisions(evaluation.outputs)
    rows = [
        [classes[c], images[c], *("-" if np.isnan(x[c]) else f"{100 * x[c]:.1f}" for x in columns.values())]
        for c in shown[np.lexsort((f1[shown], images[shown] == 0))]
    ]
    return f"<h2>Classes, weakest first</h2>{html_table(['Class', 'Images', *columns], rows, 1)}"


def _confusions(outputs: Outputs, classes: list[str], shown: np.ndarray) -> str:
    pairs, counts = np.unique(np.stack([outputs.labels, outputs.predicted], 1), axis=0, return_counts=True)
    count_of = dict(zip(map(tuple, pairs.tolist()), counts.tolist(), strict=True))
    images = np.bincount(outputs.labels, minlength=len(classes)).tolist()
    if len(shown) > MAX_MATRIX_CLASSES:
        wrong = [(label, predicted) for label, predicted in count_of if predicted not in (label, NO_PREDICTION)]
        wrong.sort(key=lambda pair: -count_of[pair])
        rows = [(classes[a], classes[b], count_of[a, b], images[a]) for a, b in wrong[:CONFUSED_PAIRS_SHOWN]]
        return f"<h2>Most confused pairs</h2>{html_table(('True class', 'Predicted', 'Images', 'Out of'), rows, 2)}"
    lines = ["<thead><tr><td></td>" + "".join(f"<th>{escape(classes[c])}</th>" for c in shown) + "</thead>"]
    for label in shown:
        lines.append(f'<tr><th class="name">{escape(classes[label])}</th>')
        for predicted in shown:
            count = count_of.get((label, predicted), 0)
            opacity = 0.7 * math.sqrt(count / max(1, images[label]))
            color = f"rgba({'42,138,74' if label == predicted else '217,98,15'},{opacity:.2f})"
            lines.append(f'<td style="background:{color}">{count}</td>')
    note = "<p><small>Rows are true classes, columns are predictions.</small></p>"
    return f'<h2>Confusion matrix</h2>{note}<table class="matrix">{"".join(lines)}</table>'


def _options_table(opt: Options) -> str:
    names = [name for name, value in vars(opt).items() if name in opt.given or value not in (None, False, [], {})]
    names.sort(key=lambda name: name not in opt.given)
    rows = [(name, getattr(opt, name), "given" if name in opt.given else "") for name in names]
    return f"<h2>Options</h2>{html_table(('Option', 'Value', ''), rows, 3)}"


def relative_paths(split: Split, data_dir: str | None) -> list[str]:
    folder = os.path.relpath(split.root, data_dir or split.root)
    prefix, names = "" if folder == "." else f"{folder}/", list(split.names)
    return [names[row] if names[row][0] == "/" else prefix + names[row] for row in split.rows.tolist()]


def _write_image_list(file: Path, last_column: str, splits: list[tuple[Split, str]], data_dir: str | None) -> None:
    """Write the path and label of every image, and its split's text in the last column."""
    if not splits:
        return file.unlink(missing_ok=True)
    paths, labels, texts = [], [], []
    data_dir = data_dir or os.path.commonpath([split.root for split, _ in splits])
    for split, text in splits:
        paths += relative_paths(split, data_dir)
        labels += split.label_texts()
        texts += [text] * len(split)
    write_columns(file, ["path", "label", last_column], (paths, labels, texts))


def write_split_files(run_dir: RunDir, data: DataSplits, data_dir: str | None) -> None:
    """Write split.csv, unless it would only repeat a very large given split, and left_out.csv."""
    used = [(split, "train" if data.evaluates_training_images else name) for name, split in data.splits.items()]
    is_worth_listing = data.has_holdout or all(len(split) <= MAX_HASHED_IMAGES for split, _ in used)
    _write_image_list(run_dir / SPLIT, "split", used if is_worth_listing else [], data_dir)
    _write_image_list(run_dir / LEFT_OUT, "reason", [(each.images, each.reason) for each in data.left_out], data_dir)


@contextlib.contextmanager
def write_split_files_in_background(run_dir: RunDir, data: DataSplits, data_dir: str | None) -> Iterator[None]:
    """Write long files in another process, so that training can start at once."""
    if sum(data.sizes.values()) < BACKGROUND_WRITE_ROWS:
        write_split_files(run_dir, data, data_dir)
        yield
        return
    with contextlib.closing(WorkerPool(lambda _: write_split_files(run_dir, data, data_dir), worker_count(1))) as pool:
        task_id = pool.submit(None)
        try:
            yield
        finally:
            pool.result(task_id)


# The building blocks of the page


def html_page(title: str, sections: list[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = "\n".join([f"<h1>{escape(title)}</h1>", *sections])
    return f'<!doctype html>\n<html lang="en">{head}<style>{STYLE}</style>\n{body}</html>\n'


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> str:
    """The first `text_columns` columns are aligned left, and the others right."""

    def line(tag: str, cells: Sequence[object]) -> str:
        texts = "".join(f'<{tag} class="name">{escape(str(cell))}</{tag}>' for cell in cells[:text_columns])
        numbers = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells[text_columns:])
        return f"<tr>{texts}{numbers}"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table><thead>{line("th", header)}</thead><tbody>{body}</tbody></table></div>'


def html_tiles(cells: Iterable[str]) -> str:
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


def _curves(log_rows: list[Metrics], best_epoch: int, hidden: list[str]) -> str:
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
