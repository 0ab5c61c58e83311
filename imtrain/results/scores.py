"""Scores. Each is a function of the validation outputs of all ranks, so it does not depend on batches or ranks."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imtrain.cluster.interface import Cluster, concat_all_gather
from imtrain.data.sources.split import Split

Scores = dict[str, float]
LOGITS_AT_ONCE = 2**19  # Scoring makes several copies of them in 64 bits.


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


SCORES: dict[str, Callable[[Outputs], float]] = {
    "top1": lambda outputs: outputs.top1.mean(),
    "top5": lambda outputs: outputs.top5.mean(),
    "loss": lambda outputs: outputs.loss.mean(),
}


def merit(scores: Mapping[str, float]) -> float:
    """What chooses best.pth and stops early. More is better."""
    return scores.get("top1", -math.inf)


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


def recall_by_class(outputs: Outputs, classes: list[str]) -> Scores:
    """In per cent, for the classes that have images."""
    scores = class_scores(outputs, len(classes))
    return {classes[label]: 100 * scores.recall[label] for label in np.flatnonzero(scores.images)}


def format_score(name: str, value: float) -> str:
    return f"{value:.4f}" if name == "loss" else f"{value:.2f}"


def describe_scores(scores: Mapping[str, float], prefix: str = "") -> str:
    """Each of SCORES, as found under `prefix` and its name."""
    return "  ".join(f"{name} {format_score(name, scores[prefix + name])}" for name in SCORES)


def describe_skipped(images: float) -> str:
    return f"  ({images:.0f} unreadable images skipped)" if images else ""


class OutputTable:
    """Collects a rank's outputs on the device, in one tensor: many small ones would leave the heap in pieces."""

    def __init__(self, images: int, device: torch.device, accuracy: Callable[..., list[Tensor]]) -> None:
        self.accuracy = accuracy
        self.indices = np.zeros(images, np.int64)
        self.rows = torch.zeros(images, len(Outputs._fields) - 1, dtype=torch.float64, device=device)
        self.count = 0

    def add(self, indices: np.ndarray, labels: Tensor, logits: Tensor) -> None:
        self.indices[self.count : self.count + len(indices)] = indices
        at_once = max(1, LOGITS_AT_ONCE // logits.shape[1])
        for some_labels, some_logits in zip(labels.split(at_once), logits.split(at_once), strict=True):
            self._add_rows(some_labels, some_logits)

    def _add_rows(self, labels: Tensor, logits: Tensor) -> None:
        loss = F.cross_entropy(logits.double(), labels, reduction="none")
        top1, top5 = self.accuracy(logits, labels, (1, 5), per_image=True)
        columns = [labels, logits.argmax(1), logits.softmax(1).amax(1), loss, top1, top5]
        start, self.count = self.count, self.count + len(labels)
        self.rows[start : self.count] = torch.stack([column.double() for column in columns], 1)

    def gather(self, cluster: Cluster) -> Outputs:
        indices = concat_all_gather(torch.from_numpy(self.indices[: self.count]), cluster).numpy()
        order = indices.argsort()
        labels, predicted, *figures = concat_all_gather(self.rows[: self.count].cpu(), cluster).numpy()[order].T
        return Outputs(indices[order], labels.astype(int), predicted.astype(int), *figures)


def compute_scores(outputs: Outputs) -> Scores:
    # Rounded, so that the last bits of a sum cannot make one of two equal scores the better.
    return {name: round(float(score(outputs)), 8) for name, score in SCORES.items()}


@dataclasses.dataclass(frozen=True)
class Validation:
    outputs: Outputs
    scores: Scores
    ema_scores: Scores
    """Empty without averaged weights."""
    skipped: int
    scored_on: str
    """The fingerprint of the images that could be read."""

    @classmethod
    def of(cls, split: Split, outputs: Outputs, ema_outputs: Outputs | None = None) -> "Validation":
        ema_scores = compute_scores(ema_outputs) if ema_outputs else {}
        skipped, scored_on = len(split) - len(outputs.indices), split.subset(outputs.indices).fingerprint()
        return cls(outputs, compute_scores(outputs), ema_scores, skipped, scored_on)

    @property
    def ema_is_better(self) -> bool:
        return bool(self.ema_scores) and merit(self.ema_scores) > merit(self.scores)

    @property
    def better_scores(self) -> Scores:
        return self.ema_scores if self.ema_is_better else self.scores

    def describe(self) -> str:
        return f"{len(self.outputs.indices)} images: {describe_scores(self.scores)}{describe_skipped(self.skipped)}"

    def val_columns(self) -> Scores:
        loss_first = {"loss": self.scores["loss"]} | self.scores
        return {f"val_{name}": value for name, value in loss_first.items()}

    def ema_columns(self) -> Scores:
        return {f"ema_{name}": value for name, value in self.ema_scores.items()}

    def result(self) -> dict[str, Any]:
        """For result.json."""
        return self.scores | self.ema_columns() | {"count": len(self.outputs.indices), "skipped": self.skipped}
