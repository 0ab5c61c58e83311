"""Cross-validation: check that folds belong together, and write their summary and out-of-fold predictions."""

import csv
import itertools
import json
import logging
import statistics
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from imtrain.config.options import PATH_FLAGS, Options
from imtrain.metrics import format_metric
from imtrain.results import report
from imtrain.results.checkpoint import Checkpoint, read_checkpoint
from imtrain.results.evaluation import Evaluation
from imtrain.results.resume import changed_options, format_changes, read_done_record
from imtrain.results.run_dir import DONE, DOUBTED, LATEST, OUT_OF_FOLD, REPORT, RESULT, RunDir, fold_name
from imtrain.system.errors import UserError
from imtrain.system.files import atomic_write, csv_text, write_json, write_text
from imtrain.tasks import task_of_result

log = logging.getLogger("imtrain")

# Each job may have its own copy of the data. The images themselves are compared by content.
MAY_DIFFER_BETWEEN_FOLDS = ("cv_id", "independent_training", "data_dir", "classes", *PATH_FLAGS)
ROWS_PER_WRITE = 1024


def _other_folds(args: Options) -> list[Path]:
    folder = Path(args.save_dir)
    if not args.num_cv_folds or folder.name != fold_name(args.cv_id):
        return []
    return [folder.with_name(fold_name(fold)) for fold in range(args.num_cv_folds) if fold != args.cv_id]


def latest_other_fold(args: Options) -> Checkpoint | None:
    """Its fold assignment covers every image that earlier folds saw, so reusing it keeps the folds disjoint."""
    files = [fold / LATEST for fold in _other_folds(args) if (fold / LATEST).exists()]
    return read_checkpoint(max(files, key=lambda file: file.stat().st_mtime_ns)).without_tensors() if files else None


def _check_same_options(first: Path, before: Mapping[str, Any], second: Path, now: Mapping[str, Any]) -> None:
    changes = {name: how for name, how in changed_options(before, now).items() if name not in MAY_DIFFER_BETWEEN_FOLDS}
    if changes:
        raise UserError(
            f"{first} and {second.name} are folds of different experiments ({format_changes(changes)}). "
            "Run all folds with the same options, or choose another --save_dir."
        )


def check_fold_flags(args: Options, run_dir: RunDir) -> None:
    """Reject a new fold whose flags differ from those of the finished folds."""
    if not run_dir.checkpoints():
        for other in _other_folds(args):
            if (other / DONE).exists():
                _check_same_options(other, read_done_record(other)["options"], run_dir.path, vars(args))


def check_fold_defaults(opt: Options, other_fold: Checkpoint) -> None:
    """Reject a new fold whose resolved defaults differ from another fold's, as they can between releases."""

    def defaults(options: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "optimizer": options["optimizer"],
            "weight_decay": options["weight_decay"],
            "teacher_input_image_size": options["teacher_input_image_size"] or options["input_image_size"],
            "head_lr_scale above 1": options.get("head_lr_scale", 1) > 1,
        }

    other_folder = Path(other_fold.file).parent
    _check_same_options(other_folder, defaults(other_fold.options), Path(opt.save_dir), defaults(vars(opt)))


def _write_csv(file: Path, rows: Iterator[list[Any]]) -> None:
    with atomic_write(file) as output:
        for chunk in itertools.batched(rows, ROWS_PER_WRITE):
            output.write(csv_text(chunk).encode(errors="backslashreplace"))


def _prediction_rows(evaluation: Evaluation, opt: Options) -> Iterator[list[Any]]:
    outputs, task, classes = evaluation.outputs, evaluation.task, evaluation.split.classes
    images = evaluation.split.subset(outputs.indices)
    probability_columns = [f"p_{name}" for name in classes[: outputs.probabilities.shape[1]]]
    yield ["path", "label", "fold", "predicted", "doubt", *probability_columns]
    numbers = np.column_stack([task.label_error_probability(outputs), outputs.probabilities])
    columns = (report.relative_paths(images, opt.data_dir), images.label_texts(), outputs.predicted, numbers)
    for path, label, predicted, values in zip(*columns, strict=True):
        predicted_text = "|".join(task.label_names(predicted, classes))
        yield [path, label, opt.cv_id, predicted_text, *values.astype(float).round(6).tolist()]


def write_fold_predictions(run_dir: RunDir, evaluation: Evaluation, opt: Options) -> None:
    """Thumbnails of the mistakes are saved too, because the job that summarises the folds may not have the images."""
    _write_csv(run_dir / OUT_OF_FOLD, _prediction_rows(evaluation, opt))
    write_text(run_dir / DOUBTED, json.dumps(report.most_confident_mistakes(evaluation, evaluation.split.classes)))


def _concatenate_csv(files: list[Path]) -> Iterator[list[str]]:
    """Keep the columns that all files have. A fold with very many images has no probabilities."""

    def rows_of(file: Path) -> Iterator[list[str]]:
        with open(file, newline="", encoding="utf-8") as lines:
            yield from csv.reader(lines)

    header = min((next(rows_of(file)) for file in files), key=len)
    yield header
    for file in files:
        yield from (row[: len(header)] for row in itertools.islice(rows_of(file), 1, None))


def summarize_folds(top_dir: Path, count: int) -> dict[str, Any]:
    """Write and return the summary of all folds. If other jobs have yet to finish theirs, return an empty one."""
    folds = [top_dir / fold_name(fold) for fold in range(count)]
    if not all((fold / DONE).exists() for fold in folds):
        return {}
    records = list(map(read_done_record, folds))
    for fold, record in zip(folds, records, strict=True):
        _check_same_options(folds[0], records[0]["options"], fold, record["options"])
    if len({record["experiment"] for record in records if "experiment" in record}) > 1:
        raise UserError(f"the folds in {top_dir} were made from different images. Train them again in another folder.")
    results = [json.loads((fold / RESULT).read_bytes()) for fold in folds]
    task = task_of_result(results[0])
    # This averages the last epochs. Each fold's best epoch was selected on that fold, so it would be optimistic.
    summary: dict[str, Any] = {}
    for name in task.metrics:
        values = [result.get(name) for result in results]
        if None not in values:
            summary |= {name: statistics.mean(values), f"{name}_std": statistics.stdev(values)}
    summary["folds"] = results
    write_json(top_dir / RESULT, summary)
    if (name := task.main_metric) in summary:
        log.info("%d folds: %s %.2f +- %.2f", count, name, summary[name], summary[f"{name}_std"])
    _write_summary_report(top_dir, folds, summary)
    log.info("To predict with all folds, pass %s to imtrain.predict as its checkpoint.", top_dir)
    return summary


def _write_summary_report(top_dir: Path, folds: list[Path], summary: Mapping[str, Any]) -> None:
    names = [name for name in summary if f"{name}_std" in summary and (name != "top5" or summary[name] < 100)]
    means = [
        f"<b>{format_metric(n, summary[n])}</b>{escape(n)}<br><small>± {format_metric(n, summary[f'{n}_std'])}</small>"
        for n in names
    ]
    rows = [
        [fold.name, result["count"], *(format_metric(name, result[name]) for name in names)]
        for fold, result in zip(folds, summary["folds"], strict=True)
    ]
    sections = [
        "<p>The mean and the standard deviation of the folds' last epochs. Each fold's folder has its own report.</p>",
        report.html_tiles(means),
        f"<h2>Folds</h2>{report.html_table(['Fold', 'Images', *names], rows, 1)}",
    ]
    if all((fold / DOUBTED).exists() for fold in folds):
        _write_csv(top_dir / OUT_OF_FOLD, _concatenate_csv([fold / OUT_OF_FOLD for fold in folds]))
        mistakes = [report.Mistake(*each) for fold in folds for each in json.loads((fold / DOUBTED).read_bytes())]
        sections += [
            "<h2>Most doubtful labels</h2>",
            f"<p>Each image is predicted by the model that was not trained on it. {OUT_OF_FOLD} lists them all.</p>",
            report.mistake_cards(sorted(mistakes, key=lambda each: -each.confidence)[: report.MISTAKES_SHOWN]),
        ]
        log.info("Out-of-fold predictions: %s", top_dir / OUT_OF_FOLD)
    else:
        log.info("There is no %s, because some folds have no %s.", OUT_OF_FOLD, DOUBTED)
    write_text(top_dir / REPORT, report.html_page(f"{top_dir.name}: {len(folds)} folds", sections))
    log.info("Report: %s", top_dir / REPORT)
