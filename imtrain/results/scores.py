"""Scores. Each is a function of the validation outputs of all ranks, so it does not depend on batches or ranks."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

Scores = dict[str, float]


class Outputs(NamedTuple):
    """One entry for each image that was scored, in the order of the split."""

    indices: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    """The probability of the predicted class."""
    loss: np.ndarray
    top1: np.ndarray
    """100 where the image was right, else 0."""
    top5: np.ndarray
    probabilities: np.ndarray
    """A column for each class, or none where that would take too much memory."""


class ClassScores(NamedTuple):
    """One entry for each class. A score is a share from 0 to 1, or NaN where it is not defined."""

    images: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


def class_scores(outputs: Outputs, classes: int = 0) -> ClassScores:
    labels, predicted = outputs.labels, outputs.predicted
    classes = max(classes, labels.max() + 1, predicted.max() + 1)
    images = np.bincount(labels, minlength=classes)
    guesses = np.bincount(predicted, minlength=classes)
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


def compute_scores(outputs: Outputs) -> Scores:
    # Rounded, so that the last bits of a sum cannot make one of two equal scores the better.
    return {name: round(float(score(outputs)), 8) for name, score in SCORES.items()}


def merit(scores: Mapping[str, float], best_metric: str) -> tuple[float, float]:
    """What chooses best.pth and stops early. More is better, and a tie goes to the lower loss."""

    def signed(name: str) -> float:
        value = scores.get(name, math.nan)
        return -math.inf if math.isnan(value) else -value if name == "loss" else value

    return signed(best_metric), signed("loss")


def recall_by_class(outputs: Outputs, classes: list[str]) -> Scores:
    """In per cent, for the classes that have images."""
    scores = class_scores(outputs, len(classes))
    return {classes[label]: 100 * scores.recall[label] for label in np.flatnonzero(scores.images)}


def telling_scores(classes: int) -> list[str]:
    """Those that are worth showing. With five classes or fewer, top-5 is always 100."""
    return [name for name in SCORES if name != "top5" or classes > 5]


def format_score(name: str, value: float) -> str:
    return f"{value:.4f}" if name == "loss" else f"{value:.2f}"


def describe_scores(scores: Mapping[str, float], classes: int, prefix: str = "") -> str:
    """Each score is found under `prefix` and its name. One that is not defined is left out."""
    values = {name: scores[prefix + name] for name in telling_scores(classes)}
    return "  ".join(f"{n} {format_score(n, x)}" for n, x in values.items() if n == "loss" or not math.isnan(x))


def describe_skipped(images: float) -> str:
    return f"  ({images:.0f} unreadable images skipped)" if images else ""
