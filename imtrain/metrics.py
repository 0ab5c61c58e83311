"""Metrics, and the columns of log.csv under which they are logged.

Each metric is a function of the outputs that all ranks have gathered, so batch size and rank count do not affect it.
"""

import csv
import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from imtrain.system.files import csv_text

Metrics = dict[str, float]

NO_PREDICTION = -1
Z_95 = 1.959964
BOOTSTRAP_SAMPLES, MAX_BOOTSTRAP_VALUES = 200, 200_000

COLUMN_PREFIXES = ("train", "val", "ema", "test")
FIRST_COLUMNS = (
    *("epoch", "lr", "train_loss", "train_top1", "val_loss", "val_top1", "val_top5", "train_time", "val_time"),
    *("images_per_s", "data_wait", "val_skipped", "skipped_updates"),
)
TIMES_AND_COUNTS = ("epoch", *FIRST_COLUMNS[FIRST_COLUMNS.index("train_time") :], "rank_wait")


class Outputs(NamedTuple):
    """A model's outputs on a split, with one row for each image that could be read, in the split's order."""

    indices: np.ndarray
    """Each image's index in the split."""
    labels: np.ndarray
    """The true class or, with --multi_label, a boolean for each class."""
    predicted: np.ndarray
    """In the same form. A single class is NO_PREDICTION where the logits were not finite."""
    loss: np.ndarray
    probabilities: np.ndarray
    """A column for each class, or no columns if that would take too much memory."""
    extras: dict[str, np.ndarray]
    """Other values for each image, which the task has computed from the logits."""

    def rows(self, rows: np.ndarray) -> "Outputs":
        extras = {name: column[rows] for name, column in self.extras.items()}
        columns = (self.indices, self.labels, self.predicted, self.loss, self.probabilities)
        indices, labels, predicted, loss, probabilities = (column[rows] for column in columns)
        return Outputs(indices, labels, predicted, loss, probabilities, extras)


class ClassMetrics(NamedTuple):
    """One value for each class. Metrics are fractions from 0 to 1, or NaN where they are undefined."""

    images: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


def accuracy(output: Tensor, target: Tensor, topk: Sequence[int] = (1,), per_image: bool = False) -> list[Tensor]:
    """Top-k accuracy in percent, for each k. Of two equal logits, the class with the lower index ranks first."""
    true_logit = output.gather(1, target[:, None])
    is_lower_class = torch.arange(output.shape[1], device=output.device) < target[:, None]
    # Ties are common in bf16, and `topk` does not break them as `argmax` does.
    rank = torch.where(is_lower_class, output >= true_logit, output > true_logit).sum(1)
    is_finite = output.isfinite().all(1)  # A diverged model is never right.
    correct = [((rank < k) & is_finite).double() for k in topk]
    return [100 * (each if per_image else each.mean()) for each in correct]


def class_metrics(outputs: Outputs, num_classes: int = 0) -> ClassMetrics:
    labels, predicted = outputs.labels, outputs.predicted
    if labels.ndim == 2:
        images, predictions, correct = labels.sum(0), predicted.sum(0), (labels & predicted).sum(0)
    else:
        num_classes = max(num_classes, labels.max() + 1, predicted.max() + 1)
        images = np.bincount(labels, minlength=num_classes)
        predictions = np.bincount(predicted[predicted != NO_PREDICTION], minlength=num_classes)
        correct = np.bincount(labels[labels == predicted], minlength=num_classes)
    with np.errstate(invalid="ignore"):
        return ClassMetrics(images, correct / predictions, correct / images, 2 * correct / (images + predictions))


def macro_average(fractions: np.ndarray) -> float:
    """The mean over the classes for which a metric is defined, in percent."""
    return math.nan if np.isnan(fractions).all() else 100 * float(np.nanmean(fractions))


def _binary_auc(values: np.ndarray, is_positive: np.ndarray) -> float:
    """The fraction of (positive, negative) pairs in which the positive has the higher value. A tie counts half."""
    negatives, positives = np.sort(values[~is_positive]), values[is_positive]
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return below.sum() / (2 * len(positives) * len(negatives))


def one_vs_rest_auc(outputs: Outputs) -> float:
    """Averaged over the classes that have images. With two classes, it is the AUC of the second."""
    present, probabilities = np.unique(outputs.labels), outputs.probabilities
    if len(present) < 2 or not probabilities.size or np.isnan(probabilities).any():
        return math.nan
    classes = [1] if probabilities.shape[1] == 2 else present
    return 100 * float(np.mean([_binary_auc(probabilities[:, c], outputs.labels == c) for c in classes]))


def multi_label_auc(outputs: Outputs) -> float:
    columns = zip(outputs.probabilities.T, outputs.labels.T, strict=True)
    areas = [_binary_auc(values, labels) for values, labels in columns if 0 < labels.sum() < len(labels)]
    return math.nan if np.isnan(outputs.probabilities).any() else macro_average(np.array(areas))


def _average_precision(values: np.ndarray, is_positive: np.ndarray) -> float:
    """The mean, over the positive images, of the precision among all images whose value is at least as high."""
    positives = np.sort(values[is_positive])
    if not len(positives) or np.isnan(values).any():
        return math.nan
    true_positives = len(positives) - np.searchsorted(positives, positives)
    return float(np.mean(true_positives / (len(values) - np.searchsorted(np.sort(values), positives))))


def average_precisions(outputs: Outputs) -> np.ndarray:
    """For each class of a multi-label task. It is NaN for a class without images."""
    return np.array(list(map(_average_precision, outputs.probabilities.T, outputs.labels.T)))


def micro_f1(outputs: Outputs) -> float:
    total = outputs.labels.sum() + outputs.predicted.sum()
    return 200 * (outputs.labels & outputs.predicted).sum() / total if total else math.nan


def wilson_interval(percent: float, count: int) -> tuple[float, float]:
    """The 95% confidence interval of an accuracy. Unlike the normal approximation, it holds near 100%."""
    fraction, spread = percent / 100, Z_95**2 / count
    centre = (fraction + spread / 2) / (1 + spread)
    half_width = math.sqrt(spread * fraction * (1 - fraction) + spread**2 / 4) / (1 + spread)
    return 100 * max(0, centre - half_width), 100 * min(1, centre + half_width)


def bootstrap_interval(metric: Callable[[Outputs], float], outputs: Outputs) -> tuple[float, float] | None:
    """The 95% confidence interval of any metric, or None if computing it would take long."""
    count = len(outputs.indices)
    if max(count, outputs.probabilities.size) > MAX_BOOTSTRAP_VALUES:
        return None
    rng = np.random.default_rng(0)
    values = np.array([metric(outputs.rows(rng.integers(count, size=count))) for _ in range(BOOTSTRAP_SAMPLES)])
    if np.isnan(values).all():
        return None
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)


def has_diverged(metrics: Mapping[str, float]) -> bool:
    """Whether the model's logits were not finite for some image."""
    return not math.isfinite(metrics.get("loss", 0))


def ranking_key(metrics: Mapping[str, float], best_metric: str) -> tuple[float, float]:
    """The key that selects best.pth and drives early stopping. Higher is better, and the lower loss breaks a tie."""

    def signed(name: str) -> float:
        value = metrics.get(name, math.nan)
        if math.isnan(value) or has_diverged(metrics):
            return -math.inf
        return -value if name == "loss" else value

    return signed(best_metric), signed("loss")


def format_metric(name: str, value: float) -> str:
    return f"{value:.4f}" if name == "loss" else f"{value:.2f}"


def split_column(name: str) -> tuple[str | None, str]:
    """Split a column's name into prefix and metric: `val_top1` gives ("val", "top1"), and `lr` gives (None, "lr")."""
    prefix, _, metric = name.partition("_")
    return (prefix, metric) if prefix in COLUMN_PREFIXES and metric else (None, name)


def is_builtin_column(name: str) -> bool:
    """False for loss terms, and for anything else that an edited script logs."""
    return split_column(name)[0] is not None or name in (*TIMES_AND_COUNTS, "lr", "loss", "top1", "count")


def format_log_row(row: Metrics, columns: Sequence[str]) -> str:
    cells = [row.get(name) for name in columns]
    return csv_text([[float(f"{cell:.8g}") if isinstance(cell, float) else cell for cell in cells]])


def format_log(rows: Sequence[Metrics]) -> str:
    """Return the text of log.csv."""
    has_accuracy = any("train_top1" in row for row in rows)
    first = [name for name in FIRST_COLUMNS if has_accuracy or "_top" not in name]
    columns = list(dict.fromkeys([*first, *(name for row in rows for name in row)]))
    return csv_text([columns]) + "".join(format_log_row(row, columns) for row in rows) if rows else ""


def parse_log(text: str) -> list[Metrics]:
    def number(cell: str) -> float:
        return int(cell) if cell.isdigit() else float(cell)

    return [{name: number(cell) for name, cell in row.items() if cell} for row in csv.DictReader(io.StringIO(text))]
