"""Scores. Each is a function of the validation outputs of all ranks, so it does not depend on batches or ranks."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

Scores = dict[str, float]
THRESHOLD = 0.5  # With --multi_label, a class is predicted where its probability is above this.
NO_PREDICTION = -1


class Outputs(NamedTuple):
    """One entry for each image that was scored, in the order of the split."""

    indices: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    """NO_PREDICTION where the outputs were not finite."""
    confidence: np.ndarray
    """The probability of the predicted class."""
    loss: np.ndarray
    top1: np.ndarray
    """100 where the image was right, else 0."""
    top5: np.ndarray
    probabilities: np.ndarray
    """A column for each class, or none where that would take too much memory."""


class TagOutputs(NamedTuple):
    """The same with --multi_label. Labels and probabilities have a column for each class."""

    indices: np.ndarray
    labels: np.ndarray
    loss: np.ndarray
    probabilities: np.ndarray

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities > THRESHOLD


AnyOutputs = Outputs | TagOutputs


class ClassScores(NamedTuple):
    """One entry for each class. A score is a share from 0 to 1, or NaN where it is not defined."""

    images: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


def class_scores(outputs: AnyOutputs, classes: int = 0) -> ClassScores:
    labels, predicted = outputs.labels, outputs.predicted
    if isinstance(outputs, TagOutputs):
        images, guesses, hits = labels.sum(0), predicted.sum(0), (labels & predicted).sum(0)
    else:
        classes = max(classes, labels.max() + 1, predicted.max() + 1)
        images = np.bincount(labels, minlength=classes)
        guesses = np.bincount(predicted[predicted != NO_PREDICTION], minlength=classes)
        hits = np.bincount(labels[labels == predicted], minlength=classes)
    with np.errstate(invalid="ignore"):
        return ClassScores(images, hits / guesses, hits / images, 2 * hits / (images + guesses))


def _area_under_curve(values: np.ndarray, is_positive: np.ndarray) -> float:
    """The share of the pairs of a positive and a negative image in which the positive is higher. A tie is half."""
    negatives, positives = np.sort(values[~is_positive]), values[is_positive]
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return below.sum() / (2 * len(positives) * len(negatives))


def auc(outputs: Outputs) -> float:
    """Of each class against the rest, averaged over the classes that have images. With two, of the second."""
    present, probabilities = np.unique(outputs.labels), outputs.probabilities
    if len(present) < 2 or not probabilities.size or np.isnan(probabilities).any():
        return math.nan
    scored = [1] if probabilities.shape[1] == 2 else present
    return 100 * float(np.mean([_area_under_curve(probabilities[:, c], outputs.labels == c) for c in scored]))


SCORES: dict[str, Callable[[Outputs], float]] = {
    "top1": lambda outputs: outputs.top1.mean(),
    "top5": lambda outputs: outputs.top5.mean(),
    "loss": lambda outputs: outputs.loss.mean(),
    "balanced_top1": lambda outputs: 100 * np.nanmean(class_scores(outputs).recall),
    "macro_f1": lambda outputs: 100 * np.nanmean(class_scores(outputs).f1),
    "auc": auc,
}


def _average_precision(values: np.ndarray, is_positive: np.ndarray) -> float:
    """The mean, over the positive images, of the precision among all images that are at least as high."""
    positives = np.sort(values[is_positive])
    if not len(positives) or np.isnan(values).any():
        return math.nan
    hits = len(positives) - np.searchsorted(positives, positives)
    return float(np.mean(hits / (len(values) - np.searchsorted(np.sort(values), positives))))


def average_precisions(outputs: TagOutputs) -> np.ndarray:
    """For each class. NaN for one without images."""
    return np.array(list(map(_average_precision, outputs.probabilities.T, outputs.labels.T)))


def _mean_where_defined(shares: np.ndarray) -> float:
    return math.nan if np.isnan(shares).all() else 100 * float(np.nanmean(shares))


def micro_f1(outputs: TagOutputs) -> float:
    labels, predicted = outputs.labels, outputs.predicted
    total = labels.sum() + predicted.sum()
    return 200 * (labels & predicted).sum() / total if total else math.nan


def tag_auc(outputs: TagOutputs) -> float:
    columns = zip(outputs.probabilities.T, outputs.labels.T, strict=True)
    areas = [_area_under_curve(values, has) for values, has in columns if 0 < has.sum() < len(has)]
    return math.nan if np.isnan(outputs.probabilities).any() else _mean_where_defined(np.array(areas))


TAG_SCORES: dict[str, Callable[[TagOutputs], float]] = {
    "map": lambda outputs: _mean_where_defined(average_precisions(outputs)),
    "loss": lambda outputs: outputs.loss.mean(),
    "macro_f1": lambda outputs: _mean_where_defined(class_scores(outputs).f1),
    "micro_f1": micro_f1,
    "auc": tag_auc,
}


def score_table(multi_label: bool) -> Mapping[str, Callable[..., float]]:
    """The first score is the headline."""
    return TAG_SCORES if multi_label else SCORES


def headline(scores: Mapping[str, object]) -> str:
    return next(iter(score_table("map" in scores)))


def compute_scores(outputs: AnyOutputs) -> Scores:
    table = score_table(isinstance(outputs, TagOutputs))
    # Rounded, so that the last bits of a sum cannot make one of two equal scores the better.
    return {name: round(float(score(outputs)), 8) for name, score in table.items()}


def has_diverged(scores: Mapping[str, float]) -> bool:
    """Whether the model's outputs for some image were not finite."""
    return not math.isfinite(scores.get("loss", 0))


def merit(scores: Mapping[str, float], best_metric: str) -> tuple[float, float]:
    """What chooses best.pth and stops early. More is better, and a tie goes to the lower loss."""

    def signed(name: str) -> float:
        value = scores.get(name, math.nan)
        return -math.inf if math.isnan(value) or has_diverged(scores) else -value if name == "loss" else value

    return signed(best_metric), signed("loss")


def scores_by_class(outputs: AnyOutputs, classes: list[str]) -> tuple[str, Scores]:
    """The name of the series, and in per cent, the score of each class that has images."""
    if isinstance(outputs, TagOutputs):
        series, shares = "class_ap", average_precisions(outputs)
    else:
        series, shares = "class_top1", class_scores(outputs, len(classes)).recall
    return series, {classes[label]: 100 * shares[label] for label in np.flatnonzero(~np.isnan(shares))}


def telling_scores(classes: int, multi_label: bool) -> list[str]:
    """Those that are worth showing. With five classes or fewer, top-5 is always 100."""
    return [name for name in score_table(multi_label) if name != "top5" or classes > 5]


def format_score(name: str, value: float) -> str:
    return f"{value:.4f}" if name == "loss" else f"{value:.2f}"


def describe_scores(scores: Mapping[str, float], classes: int, prefix: str = "") -> str:
    """Each score is found under `prefix` and its name. One that is not defined is left out."""
    values = {name: scores[prefix + name] for name in telling_scores(classes, f"{prefix}map" in scores)}
    return "  ".join(f"{n} {format_score(n, x)}" for n, x in values.items() if n == "loss" or not math.isnan(x))


def describe_skipped(images: float) -> str:
    return f"  ({images:.0f} unreadable images skipped)" if images else ""
