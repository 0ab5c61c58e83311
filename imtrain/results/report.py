"""report.html: one self-contained page of a model's scores, curves, confusions, worst mistakes and options."""

import base64
import contextlib
import io
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from imtrain.data.pipeline.decode import Unreadable, to_pillow, whole
from imtrain.data.pipeline.preprocessing import strongest_shrink
from imtrain.data.sources.split import Split
from imtrain.results import advice
from imtrain.results.charts import draw_charts
from imtrain.results.ending import Ending
from imtrain.results.intervals import interval
from imtrain.results.run_folder import REPORT, RESULT, RunFolder
from imtrain.results.scores import SCORES, Outputs, class_scores, format_score, telling_scores
from imtrain.results.validation import Validation
from imtrain.system.files import write_json, write_text

log = logging.getLogger("imtrain")

MATRIX_CLASSES = 20  # With more, the most confused pairs take the matrix's place.
CONFUSED_PAIRS = 30
MISTAKES = 24
THUMBNAIL = 160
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


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], name_columns: int) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        names = "".join(f'<{tag} class="name">{escape(str(cell))}</{tag}>' for cell in cells[:name_columns])
        numbers = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells[name_columns:])
        return f"<tr>{names}{numbers}"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table><thead>{line("th", header)}</thead><tbody>{body}</tbody></table></div>'


def _per_class(found: Outputs, classes: list[str], shown: np.ndarray) -> str:
    def per_cent(share: float) -> str:
        return "-" if np.isnan(share) else f"{100 * share:.1f}"

    images, precision, recall, f1 = class_scores(found, len(classes))
    order = shown[np.lexsort((f1[shown], images[shown] == 0))]
    rows = [[classes[c], images[c], per_cent(precision[c]), per_cent(recall[c]), per_cent(f1[c])] for c in order]
    header = ("Class", "Images", "Precision (%)", "Recall (%)", "F1 (%)")
    return f"<h2>Classes, weakest first</h2>{_table(header, rows, 1)}"


def _confusions(found: Outputs, classes: list[str], shown: np.ndarray) -> str:
    pairs, counts = np.unique(np.stack([found.labels, found.predicted], 1), axis=0, return_counts=True)
    count_of = {(label, guess): count for (label, guess), count in zip(pairs.tolist(), counts.tolist(), strict=True)}
    images = np.bincount(found.labels, minlength=len(classes))
    if len(shown) > MATRIX_CLASSES:
        wrong = sorted(((label, guess) for label, guess in count_of if label != guess), key=lambda p: -count_of[p])
        rows = [(classes[a], classes[b], count_of[a, b], images[a]) for a, b in wrong[:CONFUSED_PAIRS]]
        return f"<h2>Most confused pairs</h2>{_table(('True class', 'Taken for', 'Images', 'Out of'), rows, 2)}"
    lines = ["<thead><tr><td></td>" + "".join(f"<th>{escape(classes[c])}</th>" for c in shown) + "</thead>"]
    for label in shown:
        lines.append(f'<tr><th class="name">{escape(classes[label])}</th>')
        for guess in shown:
            share = count_of.get((label, guess), 0) / max(1, images[label])
            colour = f"rgba({'42,138,74' if label == guess else '217,98,15'},{0.7 * math.sqrt(share):.2f})"
            lines.append(f'<td style="background:{colour}">{count_of.get((label, guess), 0)}</td>')
    note = "<p><small>Rows are true classes, columns are predictions.</small></p>"
    return f'<h2>Confusion matrix</h2>{note}<table class="matrix">{"".join(lines)}</table>'


def _thumbnail(split: Split, index: int) -> str:
    with contextlib.suppress(Unreadable):  # It may have gone since it was scored.
        picture = split.open(index)
        shrink = strongest_shrink(max(picture.height, picture.width), THUMBNAIL)
        image = to_pillow(picture.region(whole(picture), shrink))
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(encoded := io.BytesIO(), "JPEG", quality=85)
        return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}">'
    return ""


def _mistakes(found: Outputs, classes: list[str], split: Split) -> str:
    wrong = np.flatnonzero(found.labels != found.predicted)
    cards = [
        f'<figure class="mistake">{_thumbnail(split, found.indices[n])}<figcaption>'
        f"is <strong>{escape(classes[found.labels[n]])}</strong><br>"
        f"taken for <strong>{escape(classes[found.predicted[n]])}</strong> ({100 * found.confidence[n]:.1f}%)<br>"
        f"<small>{escape(split.name(found.indices[n]))}</small></figcaption></figure>"
        for n in wrong[np.lexsort((found.indices[wrong], -found.confidence[wrong]))][:MISTAKES]
    ]
    return f'<h2>Most confident mistakes</h2><div class="row">{"".join(cards) or "There are none."}</div>'


def _readable(classes: list[str]) -> list[str]:
    """ImageNet's WordNet numbers with their words."""
    if len(classes) != 1000 or classes[0] != "n01440764":
        return classes
    from timm.data import ImageNetInfo

    words = ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)
    return [f"{words[name].split(',')[0]} ({name})" if name in words else name for name in classes]  # type: ignore


def _scores(validation: Validation, best_metric: str) -> str:
    figures = []
    for name in telling_scores(len(validation.split.classes)):
        if name == "loss" or not math.isnan(validation.scores[name]):
            bounds = interval(name, validation.outputs) if name in ("top1", best_metric) else None
            note = f"<br><small>95%: {' to '.join(format_score(name, x) for x in bounds)}</small>" if bounds else ""
            figures.append(f"<b>{format_score(name, validation.scores[name])}</b>{escape(name)}{note}")
    figures.append(f"<b>{validation.count:,}</b>images")
    if validation.skipped:
        figures.append(f"<b>{validation.skipped:,}</b>skipped as unreadable")
    return '<div class="row">' + "".join(f"<div>{figure}</div>" for figure in figures) + "</div>"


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
    return f"<h2>Options</h2>{_table(('Option', 'Value', ''), rows, 3)}"


def _render(title: str, ending: Ending, findings: list[str], options: Mapping[str, Any], given: Collection[str]) -> str:
    found, split, best_metric = ending.shown.outputs, ending.shown.split, options["best_metric"]
    classes, shown = _readable(split.classes), np.union1d(found.labels, found.predicted)
    sections = [
        f"<h1>{escape(title)}</h1>",
        f"<p>{_subject(ending, best_metric)}</p>",
        _scores(ending.shown, best_metric),
    ]
    if findings:
        sections.append(f'<p class="note">{escape(" ".join(findings))}</p>')
    if ending.test:
        sections += ["<h2>On the test split</h2>", _scores(ending.test, best_metric)]
    if ending.history:
        left_out = [name for name in SCORES if name not in telling_scores(len(classes))]
        sections += ["<h2>Curves</h2>", draw_charts(ending.history, ending.best_epoch, left_out)]
    sections += [
        _per_class(found, classes, shown),
        _confusions(found, classes, shown),
        _mistakes(found, classes, split),
    ]
    sections.append(_options(options, given))
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    return f'<!doctype html>\n<html lang="en">{head}<style>{STYLE}</style>\n' + "\n".join(sections) + "</html>\n"


def write_results(folder: RunFolder, ending: Ending, options: Mapping[str, Any], given: Collection[str]) -> None:
    """result.json, report.html, and the log's lines on what the scores hide."""
    write_json(folder / RESULT, ending.result())
    findings = advice.findings(ending.shown, options["class_weights"] or options["class_balanced"])
    for line in findings:
        log.info("%s", line)
    try:
        title = f"{folder.path.name}: {Path(options['arch']).name}"
        write_text(folder / REPORT, _render(title, ending, findings, options, given))
        log.info("Report: %s", folder / REPORT)
    except Exception as error:  # The scores and checkpoints are safe, and matter more.
        log.warning("The report could not be made: %s", error)
