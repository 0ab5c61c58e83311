"""Each image's prediction by the fold that has not trained on it, and the report on all folds."""

import csv
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from imtrain.results.mistakes import MISTAKES, Mistake, doubts, firmest_mistakes, mistake_cards
from imtrain.results.pages import figures, page, table
from imtrain.results.run_dir import DOUBTED, OUT_OF_FOLD, REPORT, RunDir
from imtrain.results.scores import NO_PREDICTION, Outputs, format_score
from imtrain.results.split_files import paths_below
from imtrain.results.validation import Validation
from imtrain.system.files import atomic_write, csv_text, write_text

log = logging.getLogger("imtrain")

ROWS_AT_ONCE = 1024


def _write_rows(file: Path, rows: Iterator[list[Any]]) -> None:
    with atomic_write(file) as output:
        for some in itertools.batched(rows, ROWS_AT_ONCE):
            output.write(csv_text(some).encode(errors="backslashreplace"))


def _rows(validation: Validation, fold: int, data_dir: str | None) -> Iterator[list[Any]]:
    found, classes = validation.outputs, validation.split.classes
    scored = validation.split.subset(found.indices)
    yield [
        "path",
        "label",
        "fold",
        "predicted",
        "doubt",
        *(f"p_{name}" for name in classes[: found.probabilities.shape[1]]),
    ]
    columns = (paths_below(scored, data_dir), scored.label_texts(), found.predicted, doubts(found), found.probabilities)
    for path, label, guess, doubt, probabilities in zip(*columns, strict=True):
        if isinstance(found, Outputs):
            predicted = "" if guess == NO_PREDICTION else classes[guess]
        else:
            predicted = "|".join(itertools.compress(classes, guess))
        yield [path, label, fold, predicted, *np.append(doubt, probabilities).astype(float).round(6).tolist()]


def write_fold_predictions(folder: RunDir, validation: Validation, fold: int, data_dir: str | None) -> None:
    """With pictures of its mistakes, since the job that joins the folds may not have their images."""
    _write_rows(folder / OUT_OF_FOLD, _rows(validation, fold, data_dir))
    write_text(folder / DOUBTED, json.dumps(firmest_mistakes(validation, validation.split.classes)))


def _joined(files: list[Path]) -> Iterator[list[str]]:
    """With the columns that all have. Only a fold of very many images lacks its probabilities."""

    def rows_of(file: Path) -> Iterator[list[str]]:
        with open(file, newline="", encoding="utf-8") as lines:
            yield from csv.reader(lines)

    header = min((next(rows_of(file)) for file in files), key=len)
    yield header
    for file in files:
        yield from (row[: len(header)] for row in itertools.islice(rows_of(file), 1, None))


def join_folds(top: Path, folds: list[Path], summary: Mapping[str, Any], names: list[str]) -> None:
    """`names` are the scores to show."""
    means = [
        f"<b>{format_score(n, summary[n])}</b>{escape(n)}<br><small>± {format_score(n, summary[f'{n}_std'])}</small>"
        for n in names
    ]
    rows = [
        [fold.name, result["count"], *(format_score(name, result[name]) for name in names)]
        for fold, result in zip(folds, summary["folds"], strict=True)
    ]
    sections = [
        "<p>The mean and the standard deviation of the folds' last epochs. Each fold's folder has its own report.</p>",
        figures(means),
        f"<h2>Folds</h2>{table(['Fold', 'Images', *names], rows, 1)}",
    ]
    if all((fold / DOUBTED).exists() for fold in folds):
        _write_rows(top / OUT_OF_FOLD, _joined([fold / OUT_OF_FOLD for fold in folds]))
        mistakes = [Mistake(*each) for fold in folds for each in json.loads((fold / DOUBTED).read_bytes())]
        sections += [
            "<h2>Most doubted labels</h2>",
            f"<p>Each image is judged by the model that has not trained on it. {OUT_OF_FOLD} has them all.</p>",
            mistake_cards(sorted(mistakes, key=lambda each: -each.firmness)[:MISTAKES]),
        ]
        log.info("Out-of-fold predictions: %s", top / OUT_OF_FOLD)
    else:
        log.info("There is no %s, as some folds were finished by a release that did not write it.", OUT_OF_FOLD)
    write_text(top / REPORT, page(f"{top.name}: {len(folds)} folds", sections))
    log.info("Report: %s", top / REPORT)
