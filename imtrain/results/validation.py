"""Collect a model's outputs on a split, from all ranks, and hold them with their scores."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imtrain.data.mixup import as_rows
from imtrain.data.readers.split import Split
from imtrain.distributed.comm import ProcessGroup, concat_all_gather
from imtrain.results.scores import (
    NO_PREDICTION,
    AnyOutputs,
    Outputs,
    Scores,
    TagOutputs,
    compute_scores,
    describe_scores,
    describe_skipped,
    merit,
)

LOGITS_AT_ONCE = 2**19  # Scoring makes several copies of them in 64 bits.
MAX_PROBABILITIES = 2**24  # Images times classes, up to which all probabilities are kept, as AUC needs.
MAX_TAG_PROBABILITIES = 2**28  # The same with --multi_label, where no score can do without them.
FIGURES = ("labels", "predicted", "confidence", "loss", "top1", "top5")


def as_probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(1)


def keeps_probabilities(split: Split) -> bool:
    return len(split) * len(split.classes) <= (MAX_TAG_PROBABILITIES if split.multi_label else MAX_PROBABILITIES)


class OutputTable:
    """Collects a rank's outputs on the device, in whole tables: many small tensors would leave the heap in pieces."""

    def __init__(self, split: Split, device: torch.device, accuracy: Callable[..., list[Tensor]]) -> None:
        self.split, self.accuracy = split, accuracy
        self.indices = np.zeros(len(split), np.int64)
        figures = 1 if split.multi_label else len(FIGURES)
        self.figures = torch.zeros(len(split), figures, dtype=torch.float64, device=device)
        columns = len(split.classes) if keeps_probabilities(split) else 0
        self.probabilities = torch.empty(len(split), columns, device=device)
        self.count = 0

    def add(self, indices: np.ndarray, labels: Tensor, logits: Tensor) -> None:
        self.indices[self.count : self.count + len(indices)] = indices
        at_once = max(1, LOGITS_AT_ONCE // logits.shape[1])
        for some_labels, some_logits in zip(labels.split(at_once), logits.split(at_once), strict=True):
            self._add_rows(some_labels, some_logits)

    def _add_rows(self, labels: Tensor, logits: Tensor) -> None:
        probabilities = as_probabilities(logits, self.split.multi_label)
        if self.split.multi_label:
            rows = as_rows(labels, logits.shape[1]).double()
            figures = [F.binary_cross_entropy_with_logits(logits.double(), rows, reduction="none").mean(1)]
        else:
            loss = F.cross_entropy(logits.double(), labels, reduction="none")
            top1, top5 = self.accuracy(logits, labels, (1, 5), per_image=True)
            predicted = logits.argmax(1).where(loss.isfinite(), NO_PREDICTION)
            figures = [labels, predicted, probabilities.amax(1), loss, top1, top5]
        place = slice(self.count, self.count + len(labels))
        self.figures[place] = torch.stack([column.double() for column in figures], 1)
        self.probabilities[place] = probabilities[:, : self.probabilities.shape[1]]
        self.count = place.stop

    def gather(self, comm: ProcessGroup) -> AnyOutputs:
        def of_all_ranks(table: Tensor) -> np.ndarray:
            return concat_all_gather(table[: self.count].to("cpu", copy=True), comm).numpy()

        indices = of_all_ranks(torch.from_numpy(self.indices))
        order = indices.argsort()
        indices, figures = indices[order], of_all_ranks(self.figures)[order].T
        probabilities = of_all_ranks(self.probabilities)[order]
        if self.split.multi_label:
            rows = as_rows(torch.from_numpy(self.split.labels[indices]).long(), len(self.split.classes))
            return TagOutputs(indices, rows.bool().numpy(), figures[0], probabilities)
        labels, predicted, confidence, loss, top1, top5 = figures
        return Outputs(indices, labels.astype(int), predicted.astype(int), confidence, loss, top1, top5, probabilities)


@dataclasses.dataclass(frozen=True)
class Validation:
    split: Split
    outputs: AnyOutputs
    scores: Scores
    ema: "Validation | None" = None
    """That of the averaged weights."""

    @classmethod
    def of(cls, split: Split, outputs: AnyOutputs, ema_outputs: AnyOutputs | None = None) -> "Validation":
        return cls(split, outputs, compute_scores(outputs), cls.of(split, ema_outputs) if ema_outputs else None)

    @property
    def count(self) -> int:
        return len(self.outputs.indices)

    @property
    def skipped(self) -> int:
        return len(self.split) - self.count

    @property
    def non_finite(self) -> int:
        """For how many images the model's outputs were infinite or NaN."""
        return int((~np.isfinite(self.outputs.loss)).sum())

    @property
    def scored_on(self) -> str:
        """The fingerprint of the images that could be read."""
        return self.split.subset(self.outputs.indices).fingerprint()

    def better(self, best_metric: str) -> "Validation":
        """This, or that of the averaged weights."""
        return self.ema if self.ema and merit(self.ema.scores, best_metric) > merit(self.scores, best_metric) else self

    def describe(self) -> str:
        scores = describe_scores(self.scores, len(self.split.classes))
        return f"{self.count} images: {scores}{describe_skipped(self.skipped)}"

    def named(self, owner: str) -> Scores:
        return {f"{owner}_{name}": value for name, value in self.scores.items()}

    def result(self) -> dict[str, Any]:
        """For result.json."""
        return (
            self.scores | (self.ema.named("ema") if self.ema else {}) | {"count": self.count, "skipped": self.skipped}
        )
