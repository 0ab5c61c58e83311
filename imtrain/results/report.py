"""Write a run's results: result.json, split.csv, left_out.csv and the self-contained report.html."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from html import escape
from pathlib import Path

import numpy as np

from imtrain.config.options import Options
from imtrain.data.readers.load import MAX_HASHED_IMAGES, DataSplits
from imtrain.data.readers.split import Split
from imtrain.data.workers import WorkerPool
from imtrain.metrics import NO_PREDICTION, Outputs, average_precisions, class_metrics, format_metric
from imtrain.results import html
from imtrain.results.evaluation import Evaluation, Results
from imtrain.results.messages import diagnose
from imtrain.results.run_dir import LEFT_OUT, REPORT, RESULT, SPLIT, RunDir
from imtrain.system.files import write_columns, write_json, write_text
from imtrain.system.hardware import worker_count

log = logging.getLogger("imtrain")

MAX_MATRIX_CLASSES = 20  # With more classes, a list of the most confused pairs replaces the confusion matrix.
CONFUSED_PAIRS_SHOWN = 30
BACKGROUND_WRITE_ROWS = 20_000


def write_results(run_dir: RunDir, results: Results, opt: Options, data: DataSplits) -> None:
    """Write result.json and report.html, and log what the metrics hide."""
    write_json(run_dir / RESULT, results.to_dict())
    findings = diagnose(results.reported, opt, data)
    for line in findings:
        log.info("%s", line)
    try:
        title = f"{run_dir.path.name}: {Path(opt.arch).name}"
        write_text(run_dir / REPORT, html.page(title, _sections(results, findings, opt)))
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
        sections += ["<h2>Curves</h2>", html.curves(results.log_rows, results.best_epoch, hidden)]
    by_class = class_metrics(outputs, len(classes))
    shown = np.flatnonzero(~np.isnan(by_class.f1))  # The classes that have images or were predicted.
    sections.append(_class_table(evaluation, classes, shown))
    if "top1" in task.metrics:
        sections.append(_confusions(outputs, classes, shown))
    mistakes = html.most_confident_mistakes(evaluation, classes)
    return [*sections, "<h2>Most confident mistakes</h2>", html.mistake_cards(mistakes), _options_table(opt)]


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
    return html.tiles(cells)


def _class_table(evaluation: Evaluation, classes: list[str], shown: np.ndarray) -> str:
    images, precision, recall, f1 = class_metrics(evaluation.outputs, len(classes))
    columns = {"Precision (%)": precision, "Recall (%)": recall, "F1 (%)": f1}
    if "map" in evaluation.metrics:
        columns["Average precision (%)"] = average_precisions(evaluation.outputs)
    rows = [
        [classes[c], images[c], *("-" if np.isnan(x[c]) else f"{100 * x[c]:.1f}" for x in columns.values())]
        for c in shown[np.lexsort((f1[shown], images[shown] == 0))]
    ]
    return f"<h2>Classes, weakest first</h2>{html.table(['Class', 'Images', *columns], rows, 1)}"


def _confusions(outputs: Outputs, classes: list[str], shown: np.ndarray) -> str:
    pairs, counts = np.unique(np.stack([outputs.labels, outputs.predicted], 1), axis=0, return_counts=True)
    count_of = dict(zip(map(tuple, pairs.tolist()), counts.tolist(), strict=True))
    images = np.bincount(outputs.labels, minlength=len(classes)).tolist()
    if len(shown) > MAX_MATRIX_CLASSES:
        wrong = [(label, predicted) for label, predicted in count_of if predicted not in (label, NO_PREDICTION)]
        wrong.sort(key=lambda pair: -count_of[pair])
        rows = [(classes[a], classes[b], count_of[a, b], images[a]) for a, b in wrong[:CONFUSED_PAIRS_SHOWN]]
        return f"<h2>Most confused pairs</h2>{html.table(('True class', 'Predicted', 'Images', 'Out of'), rows, 2)}"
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
    return f"<h2>Options</h2>{html.table(('Option', 'Value', ''), rows, 3)}"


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
