"""report.html: one self-contained page of a model's scores, curves, confusions, worst mistakes and options."""

import logging
import math
from collections.abc import Collection, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from imtrain.results import advice
from imtrain.results.charts import draw_charts
from imtrain.results.ending import Ending
from imtrain.results.intervals import interval
from imtrain.results.mistakes import firmest_mistakes, mistake_cards
from imtrain.results.out_of_fold import write_fold_predictions
from imtrain.results.pages import figures, page, table
from imtrain.results.run_dir import REPORT, RESULT, RunDir
from imtrain.results.scores import (
    NO_PREDICTION,
    SCORES,
    AnyOutputs,
    Outputs,
    TagOutputs,
    average_precisions,
    class_scores,
    format_score,
    telling_scores,
)
from imtrain.results.validation import Validation
from imtrain.system.files import write_json, write_text

log = logging.getLogger("imtrain")

MATRIX_CLASSES = 20  # With more, the most confused pairs take the matrix's place.
CONFUSED_PAIRS = 30


def _per_class(found: AnyOutputs, classes: list[str], shown: np.ndarray) -> str:
    def per_cent(share: float) -> str:
        return "-" if np.isnan(share) else f"{100 * share:.1f}"

    images, precision, recall, f1 = class_scores(found, len(classes))
    order = shown[np.lexsort((f1[shown], images[shown] == 0))]
    rows = [[classes[c], images[c], per_cent(precision[c]), per_cent(recall[c]), per_cent(f1[c])] for c in order]
    header: tuple[str, ...] = ("Class", "Images", "Precision (%)", "Recall (%)", "F1 (%)")
    if isinstance(found, TagOutputs):
        precisions = average_precisions(found)
        header += ("Average precision (%)",)
        rows = [[*row, per_cent(precisions[c])] for c, row in zip(order, rows, strict=True)]
    return f"<h2>Classes, weakest first</h2>{table(header, rows, 1)}"


def _confusions(found: Outputs, classes: list[str], shown: np.ndarray) -> str:
    pairs, counts = np.unique(np.stack([found.labels, found.predicted], 1), axis=0, return_counts=True)
    count_of = {(label, guess): count for (label, guess), count in zip(pairs.tolist(), counts.tolist(), strict=True)}
    images = np.bincount(found.labels, minlength=len(classes)).tolist()
    if len(shown) > MATRIX_CLASSES:
        wrong = sorted(
            ((label, guess) for label, guess in count_of if guess not in (label, NO_PREDICTION)),
            key=lambda p: -count_of[p],
        )
        rows = [(classes[a], classes[b], count_of[a, b], images[a]) for a, b in wrong[:CONFUSED_PAIRS]]
        return f"<h2>Most confused pairs</h2>{table(('True class', 'Taken for', 'Images', 'Out of'), rows, 2)}"
    lines = ["<thead><tr><td></td>" + "".join(f"<th>{escape(classes[c])}</th>" for c in shown) + "</thead>"]
    for label in shown:
        lines.append(f'<tr><th class="name">{escape(classes[label])}</th>')
        for guess in shown:
            share = count_of.get((label, guess), 0) / max(1, images[label])
            colour = f"rgba({'42,138,74' if label == guess else '217,98,15'},{0.7 * math.sqrt(share):.2f})"
            lines.append(f'<td style="background:{colour}">{count_of.get((label, guess), 0)}</td>')
    note = "<p><small>Rows are true classes, columns are predictions.</small></p>"
    return f'<h2>Confusion matrix</h2>{note}<table class="matrix">{"".join(lines)}</table>'


def _readable(classes: list[str]) -> list[str]:
    """ImageNet's WordNet numbers with their words."""
    if len(classes) != 1000 or classes[0] != "n01440764":
        return classes
    from timm.data import ImageNetInfo

    words = ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)
    return [f"{words[name].split(',')[0]} ({name})" if name in words else name for name in classes]  # type: ignore


def _scores(validation: Validation, best_metric: str) -> str:
    cells = []
    for name in telling_scores(len(validation.split.classes), validation.split.multi_label):
        if name == "loss" or not math.isnan(validation.scores[name]):
            bounds = interval(name, validation.outputs) if name in ("top1", best_metric) else None
            note = f"<br><small>95%: {' to '.join(format_score(name, x) for x in bounds)}</small>" if bounds else ""
            cells.append(f"<b>{format_score(name, validation.scores[name])}</b>{escape(name)}{note}")
    cells.append(f"<b>{validation.count:,}</b>images")
    if validation.skipped:
        cells.append(f"<b>{validation.skipped:,}</b>skipped as unreadable")
    return figures(cells)


def _subject(ending: Ending, best_metric: str) -> str:
    if ending.is_on_training_images:
        return "<b>These are the training images, which the weights have seen.</b>"
    if not ending.best:
        return "Scores on the validation images."
    epochs = int(ending.history[-1]["epoch"]) + 1
    return (
        f"This page describes <b>best.pth</b>, from epoch {ending.best_epoch + 1} of {epochs}. It was chosen by "
        f"{escape(best_metric)} on these validation images, which flatters that score a little."
    )


def _options(options: Mapping[str, Any], given: Collection[str]) -> str:
    def row(name: str) -> tuple[str, str, str]:
        return name, str(options[name]), "given" if name in given else ""

    in_effect = [name for name, value in options.items() if name in given or value not in (None, False, [], {})]
    rows = map(row, sorted(in_effect, key=lambda name: name not in given))
    return f"<h2>Options</h2>{table(('Option', 'Value', ''), rows, 3)}"


def _render(title: str, ending: Ending, findings: list[str], options: Mapping[str, Any], given: Collection[str]) -> str:
    found, split, best_metric = ending.shown.outputs, ending.shown.split, options["best_metric"]
    classes = _readable(split.classes)
    sections = [
        f"<p>{_subject(ending, best_metric)}</p>",
        _scores(ending.shown, best_metric),
    ]
    if findings:
        sections.append(f'<p class="note">{escape(" ".join(findings))}</p>')
    if ending.test:
        sections += ["<h2>On the test split</h2>", _scores(ending.test, best_metric)]
    if ending.history:
        left_out = [name for name in SCORES if name not in telling_scores(len(classes), split.multi_label)]
        sections += ["<h2>Curves</h2>", draw_charts(ending.history, ending.best_epoch, left_out)]
    if isinstance(found, Outputs):
        shown = np.union1d(found.labels, found.predicted[found.predicted != NO_PREDICTION])
        sections += [_per_class(found, classes, shown), _confusions(found, classes, shown)]
    else:
        sections.append(_per_class(found, classes, np.flatnonzero((found.labels | found.predicted).any(0))))
    sections += ["<h2>Most confident mistakes</h2>", mistake_cards(firmest_mistakes(ending.shown, classes))]
    return page(title, [*sections, _options(options, given)])


def write_results(folder: RunDir, ending: Ending, options: Mapping[str, Any], given: Collection[str]) -> None:
    """result.json, report.html, and the log's lines on what the scores hide."""
    write_json(folder / RESULT, ending.result())
    if options["num_cv_folds"] and not options["evaluate_only"]:
        write_fold_predictions(folder, ending.last, options["cv_id"], options["data_dir"])
    findings = advice.findings(ending.shown, options["class_weights"] or options["class_balanced"])
    for line in findings:
        log.info("%s", line)
    try:
        title = f"{folder.path.name}: {Path(options['arch']).name}"
        write_text(folder / REPORT, _render(title, ending, findings, options, given))
        log.info("Report: %s", folder / REPORT)
    except Exception as error:  # The scores and checkpoints are safe, and matter more.
        log.warning("The report could not be made: %s", error)
