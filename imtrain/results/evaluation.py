"""Collect a model's outputs on a split from all ranks, and hold them together with their metrics."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imtrain.data.readers.split import Split
from imtrain.distributed.comm import ProcessGroup, concat_all_gather
from imtrain.metrics import Metrics, Outputs, ranking_key
from imtrain.tasks import Task

LOGITS_PER_CHUNK = 2**19  # Computing the metrics makes several 64-bit copies of the logits.


class OutputCollector:
    """Stores one rank's outputs on the device. Its tables are preallocated, as small tensors would fragment memory."""

    def __init__(self, split: Split, task: Task, device: torch.device) -> None:
        self.split, self.task = split, task
        self.indices = np.zeros(len(split), np.int64)
        self.names: list[str] = []
        self.values = torch.zeros(0, 0, dtype=torch.float64, device=device)
        columns = len(split.classes) if task.keeps_probabilities(split) else 0
        self.probabilities = torch.empty(len(split), columns, device=device)
        self.count = 0

    def add(self, logits: Tensor, targets: Tensor, indices: np.ndarray) -> None:
        self.indices[self.count : self.count + len(indices)] = indices
        chunk_size = max(1, LOGITS_PER_CHUNK // logits.shape[1])
        for chunk in zip(logits.split(chunk_size), targets.split(chunk_size), strict=True):
            self._add_chunk(*chunk)

    def _add_chunk(self, logits: Tensor, targets: Tensor) -> None:
        values = {"loss": self.task.loss(logits.double(), targets), **self.task.extras(logits, targets)}
        if not self.names:
            self.names, self.values = list(values), self.values.new_zeros(len(self.split), len(values))
        rows = slice(self.count, self.count + len(logits))
        self.values[rows] = torch.stack([column.double() for column in values.values()], 1)
        self.probabilities[rows] = self.task.activation(logits)[:, : self.probabilities.shape[1]]
        self.count = rows.stop

    def gather(self, comm: ProcessGroup) -> "Evaluation | None":
        """All ranks call this, and get the same result. It is None if no image could be read."""
        names = max(comm.gather(self.names), key=len)  # A rank may have had no images.
        if not names:
            return None

        def from_all_ranks(table: Tensor) -> np.ndarray:
            return concat_all_gather(table[: self.count].to("cpu", copy=True), comm).numpy()

        indices = from_all_ranks(torch.from_numpy(self.indices))
        order = indices.argsort()
        values = from_all_ranks(self.values.view(len(self.values), len(names)))[order]
        extras = dict(zip(names, values.T, strict=True))
        indices, loss, probabilities = indices[order], extras.pop("loss"), from_all_ranks(self.probabilities)[order]
        labels, predicted = self.task.labels_and_predictions(self.split.subset(indices), probabilities, extras)
        outputs = Outputs(indices, labels, predicted, loss, probabilities, extras)
        return Evaluation(self.split, self.task, outputs, self.task.compute_metrics(outputs))


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One model's outputs and metrics on one split."""

    split: Split
    task: Task
    outputs: Outputs
    metrics: Metrics
    ema: "Evaluation | None" = None

    @property
    def count(self) -> int:
        return len(self.outputs.indices)

    @property
    def skipped(self) -> int:
        """The number of unreadable images."""
        return len(self.split) - self.count

    @property
    def non_finite(self) -> int:
        """The number of images for which the logits were infinite or NaN."""
        return int((~np.isfinite(self.outputs.loss)).sum())

    def fingerprint(self) -> str:
        """Identifies the images that were evaluated."""
        return self.split.subset(self.outputs.indices).fingerprint()

    def model_or_ema(self, best_metric: str) -> "Evaluation":
        """Return whichever is better."""
        if self.ema and ranking_key(self.ema.metrics, best_metric) > ranking_key(self.metrics, best_metric):
            return self.ema
        return self

    def prefixed(self, prefix: str) -> Metrics:
        return {f"{prefix}_{name}": value for name, value in self.metrics.items()}

    def by_class(self) -> Metrics:
        """The main metric of each class that has images, in percent."""
        classes = self.split.classes
        fractions = self.task.main_metric_by_class(self.outputs, len(classes))
        return {classes[label]: 100 * fractions[label] for label in np.flatnonzero(~np.isnan(fractions))}

    def __str__(self) -> str:
        metrics = self.task.format_metrics(self.metrics, len(self.split.classes))
        return f"{self.count} images: {metrics}{format_skipped(self.skipped)}"


def format_skipped(images: float) -> str:
    return f"  ({images:.0f} unreadable images skipped)" if images else ""


@dataclasses.dataclass(frozen=True)
class Results:
    """The final results of a run."""

    last: Evaluation
    """Of the last epoch's model or, with --evaluate_only, of the given weights."""
    best: Evaluation | None = None
    best_epoch: int = -1
    test: Evaluation | None = None
    """Of best.pth or, with --evaluate_only, of the given weights."""
    log_rows: list[Metrics] = dataclasses.field(default_factory=list)
    is_on_training_images: bool = False

    @property
    def reported(self) -> Evaluation:
        """Of the model that the user should take."""
        return self.best or self.last

    def to_dict(self) -> dict[str, Any]:
        """Return the content of result.json."""
        result: dict[str, Any] = self.last.metrics | (self.last.ema.prefixed("ema") if self.last.ema else {})
        result |= {"count": self.last.count, "skipped": self.last.skipped}
        if self.best_epoch >= 0:
            result |= self.reported.prefixed("best") | {"best_epoch": self.best_epoch}
        if self.test:
            result |= self.test.prefixed("test") | {"test_count": self.test.count, "test_skipped": self.test.skipped}
        return result | {"split": "train"} if self.is_on_training_images else result
