"""One class for each kind of target. It owns the loss, the activation, the metrics and the prediction columns."""

import abc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from imtrain.config.options import Options
from imtrain.data.mixup import multi_hot
from imtrain.data.readers.split import Split
from imtrain.losses import BinaryLoss, ClassWeighted, LabelSmoothLoss, MultiLabelLoss
from imtrain.metrics import (
    NO_PREDICTION,
    Metrics,
    Outputs,
    accuracy,
    average_precisions,
    bootstrap_interval,
    class_metrics,
    format_metric,
    macro_average,
    micro_f1,
    multi_label_auc,
    one_vs_rest_auc,
    wilson_interval,
)
from imtrain.system.errors import UserError

Rows = list[list[object]]
DEFAULT_THRESHOLD = 0.5  # With --multi_label, a class is predicted where its probability is above this.


class PredictionColumns(NamedTuple):
    """Columns of a CSV file of predictions."""

    header: list[str]
    cells: Callable[[Tensor], Rows]
    """Maps a batch of probabilities to one row of cells for each image."""


def _rounded(probabilities: Tensor) -> Rows:
    return probabilities.double().round(decimals=6).tolist()


def probability_columns(header: list[str], class_indices: Sequence[int]) -> PredictionColumns:
    return PredictionColumns(header, lambda probabilities: _rounded(probabilities[:, list(class_indices)]))


def top_k_columns(classes: list[str], k: int) -> PredictionColumns:
    def cells(probabilities: Tensor) -> Rows:
        values, labels = (each[:, :k] for each in probabilities.sort(descending=True, stable=True))
        return [
            [cell for label, value in zip(*row, strict=True) for cell in (classes[label], value)]
            for row in zip(labels.tolist(), _rounded(values), strict=True)
        ]

    suffixes = ["", *(f"_{rank}" for rank in range(2, min(k, len(classes)) + 1))]
    return PredictionColumns([f"{name}{suffix}" for suffix in suffixes for name in ("label", "probability")], cells)


class Task(abc.ABC):
    name: str
    loss: nn.Module
    """The loss for each image, without smoothing or class weights. Validation and distillation use it."""
    metrics: dict[str, Callable[[Outputs], float]]
    """The validation metrics. The first is the main one."""
    max_probabilities: int
    """Evaluation keeps all probabilities, for metrics such as AUC, up to this many images times classes."""
    class_series: str
    """The name under which trackers receive the main metric of each class."""
    scratch_lr: float | None = None
    """If set, training from scratch defaults to AdamW with this learning rate."""

    # Training

    @abc.abstractmethod
    def build_criterion(self, opt: Options, train: Split) -> nn.Module:
        """Return the training loss, with one value for each image."""

    @abc.abstractmethod
    def activation(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities."""

    def train_metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Values for each image, whose means are logged during training."""
        return {}

    def class_priors(self, train: Split) -> np.ndarray | None:
        """The probabilities that --zero_head makes the model start from, unless they are uniform."""
        return None

    # Evaluation

    @abc.abstractmethod
    def check_evaluable(self, splits: Mapping[str, Split], best_metric: str) -> None:
        """Raise UserError if the metrics cannot be computed on splits of this size."""

    def extras(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Values for each image that evaluation keeps besides the loss and the probabilities."""
        return {}

    @abc.abstractmethod
    def labels_and_predictions(
        self, split: Split, probabilities: np.ndarray, extras: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the fields `labels` and `predicted` of `Outputs`, for the images of `split`."""

    @abc.abstractmethod
    def main_metric_by_class(self, outputs: Outputs, num_classes: int) -> np.ndarray:
        """A fraction for each class, or NaN for a class without images."""

    @abc.abstractmethod
    def label_error_probability(self, outputs: Outputs) -> np.ndarray:
        """For each image, the model's probability that its label is wrong."""

    @abc.abstractmethod
    def describe_error(self, outputs: Outputs, row: int, classes: list[str]) -> tuple[str, str]:
        """For a misclassified image, return a phrase such as "predicted as" and the class that it is about."""

    def error_confidence(self, outputs: Outputs) -> np.ndarray:
        """For each image, how confident the model is in its prediction, if that is wrong."""
        return self.label_error_probability(outputs)

    @abc.abstractmethod
    def label_names(self, labels: np.ndarray, classes: list[str]) -> list[str]:
        """The class names in one row of `Outputs.labels` or `Outputs.predicted`."""

    # Prediction

    @abc.abstractmethod
    def label_column(self, header: str, classes: list[str], threshold: float | None) -> PredictionColumns:
        """One column with the predicted class or classes. `threshold` is the value of --threshold, if given."""

    @abc.abstractmethod
    def default_columns(self, classes: list[str], threshold: float | None) -> PredictionColumns:
        """What imtrain.predict writes unless a flag asks for other columns."""

    # The same for all tasks

    @property
    def main_metric(self) -> str:
        return next(iter(self.metrics))

    def keeps_probabilities(self, split: Split) -> bool:
        return len(split) * len(split.classes) <= self.max_probabilities

    def compute_metrics(self, outputs: Outputs) -> Metrics:
        # Rounded, so that the last bits of a sum cannot make one of two equal results the better one.
        return {name: round(float(metric(outputs)), 8) for name, metric in self.metrics.items()}

    def confidence_interval(self, name: str, outputs: Outputs) -> tuple[float, float] | None:
        return bootstrap_interval(self.metrics[name], outputs)

    def shown_metrics(self, num_classes: int) -> list[str]:
        """With five classes or fewer, top-5 accuracy is always 100."""
        return [name for name in self.metrics if name != "top5" or num_classes > 5]

    def format_metrics(self, values: Mapping[str, float], num_classes: int, prefix: str = "") -> str:
        """Format the metrics that are stored in `values` under `prefix`, except for undefined ones."""
        shown = {name: values[prefix + name] for name in self.shown_metrics(num_classes)}
        return "  ".join(f"{n} {format_metric(n, x)}" for n, x in shown.items() if n == "loss" or not math.isnan(x))


class SingleLabelTask(Task):
    """Each image has exactly one class."""

    name = "single-label"
    loss = LabelSmoothLoss(reduction="none")
    metrics = {
        "top1": lambda outputs: outputs.extras["top1"].mean(),
        "top5": lambda outputs: outputs.extras["top5"].mean(),
        "loss": lambda outputs: outputs.loss.mean(),
        "balanced_top1": lambda outputs: macro_average(class_metrics(outputs).recall),
        "macro_f1": lambda outputs: macro_average(class_metrics(outputs).f1),
        "auc": one_vs_rest_auc,
    }
    max_probabilities = 2**24
    class_series = "class_top1"

    def build_criterion(self, opt: Options, train: Split) -> nn.Module:
        smoothing = opt.label_smoothing_eps if opt.label_smoothing else 0
        criterion = LabelSmoothLoss(smoothing, "none")
        if opt.bce_loss:
            criterion = BinaryLoss(smoothing, "none", opt.bce_target_thresh)
        return ClassWeighted(criterion, train.counts()) if opt.class_weights else criterion

    def activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def train_metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        labels = targets if targets.ndim == 1 else targets.argmax(1)  # After mixup, the larger part counts.
        return {"top1": (logits.argmax(1) == labels) * 100.0}

    def check_evaluable(self, splits: Mapping[str, Split], best_metric: str) -> None:
        if best_metric == "auc" and not self.keeps_probabilities(splits["val"]):
            raise UserError(
                f"AUC is computed only up to {self.max_probabilities:,} images times classes. "
                "Choose another --best_metric."
            )

    def extras(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        top1, top5 = accuracy(logits, targets, (1, 5), per_image=True)
        predicted = logits.argmax(1).where(logits.isfinite().all(1), NO_PREDICTION)
        return {"top1": top1, "top5": top5, "predicted": predicted, "confidence": self.activation(logits).amax(1)}

    def labels_and_predictions(
        self, split: Split, probabilities: np.ndarray, extras: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        return split.labels.astype(int), extras["predicted"].astype(int)

    def main_metric_by_class(self, outputs: Outputs, num_classes: int) -> np.ndarray:
        return class_metrics(outputs, num_classes).recall

    def confidence_interval(self, name: str, outputs: Outputs) -> tuple[float, float] | None:
        if name == "top1":
            return wilson_interval(self.metrics[name](outputs), len(outputs.indices))
        if name != "auc":  # Resampling is much faster without the probabilities.
            outputs = outputs._replace(probabilities=outputs.probabilities[:, :0])
        return super().confidence_interval(name, outputs)

    def label_error_probability(self, outputs: Outputs) -> np.ndarray:
        return -np.expm1(-outputs.loss)

    def error_confidence(self, outputs: Outputs) -> np.ndarray:
        return outputs.extras["confidence"]

    def describe_error(self, outputs: Outputs, row: int, classes: list[str]) -> tuple[str, str]:
        return "predicted as", classes[outputs.predicted[row]]

    def label_names(self, labels: np.ndarray, classes: list[str]) -> list[str]:
        return [] if labels == NO_PREDICTION else [classes[labels]]

    def label_column(self, header: str, classes: list[str], threshold: float | None) -> PredictionColumns:
        def cells(probabilities: Tensor) -> Rows:
            return [[classes[label]] for label in probabilities.argmax(1).tolist()]

        return PredictionColumns([header], cells)

    def default_columns(self, classes: list[str], threshold: float | None) -> PredictionColumns:
        return top_k_columns(classes, 1)


class MultiLabelTask(Task):
    """Each image has any number of classes (--multi_label)."""

    name = "multi-label"
    loss = MultiLabelLoss()
    metrics = {
        "map": lambda outputs: macro_average(average_precisions(outputs)),
        "loss": lambda outputs: outputs.loss.mean(),
        "macro_f1": lambda outputs: macro_average(class_metrics(outputs).f1),
        "micro_f1": micro_f1,
        "auc": multi_label_auc,
    }
    max_probabilities = 2**28
    class_series = "class_ap"
    scratch_lr = 0.004  # The loss is a mean over classes, so its gradients are far too small for SGD's default.

    def build_criterion(self, opt: Options, train: Split) -> nn.Module:
        smoothing = opt.label_smoothing_eps if opt.label_smoothing else 0
        return MultiLabelLoss(smoothing, opt.bce_target_thresh, self.class_priors(train) if opt.class_weights else None)

    def activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def class_priors(self, train: Split) -> np.ndarray:
        return train.counts() / len(train)

    def check_evaluable(self, splits: Mapping[str, Split], best_metric: str) -> None:
        if not all(self.keeps_probabilities(split) for name, split in splits.items() if name != "train"):
            raise UserError(
                f"mAP is computed only up to {self.max_probabilities:,} images times classes. Evaluate fewer images."
            )

    def labels_and_predictions(
        self, split: Split, probabilities: np.ndarray, extras: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        labels = multi_hot(torch.from_numpy(split.labels).long(), len(split.classes))
        return labels.bool().numpy(), probabilities > DEFAULT_THRESHOLD

    def main_metric_by_class(self, outputs: Outputs, num_classes: int) -> np.ndarray:
        return average_precisions(outputs)

    def label_error_probability(self, outputs: Outputs) -> np.ndarray:
        return np.abs(outputs.probabilities - outputs.labels).max(1)  # That of the most doubtful class.

    def describe_error(self, outputs: Outputs, row: int, classes: list[str]) -> tuple[str, str]:
        worst = np.abs(outputs.probabilities[row] - outputs.labels[row]).argmax()
        return "predicted not to have" if outputs.labels[row, worst] else "predicted to have", classes[worst]

    def label_names(self, labels: np.ndarray, classes: list[str]) -> list[str]:
        return list(itertools.compress(classes, labels))

    def label_column(self, header: str, classes: list[str], threshold: float | None) -> PredictionColumns:
        separator = "|" if any(" " in name for name in classes) else " "

        def cells(probabilities: Tensor) -> Rows:
            predicted = (probabilities > (threshold or DEFAULT_THRESHOLD)).numpy()
            return [[separator.join(self.label_names(row, classes))] for row in predicted]

        return PredictionColumns([header], cells)

    def default_columns(self, classes: list[str], threshold: float | None) -> PredictionColumns:
        return self.label_column("labels", classes, threshold)


SINGLE_LABEL, MULTI_LABEL = SingleLabelTask(), MultiLabelTask()


def get_task(options: Mapping[str, Any]) -> Task:
    """Return the task of a run's options, such as `vars(opt)` or those in a checkpoint."""
    return MULTI_LABEL if options["multi_label"] else SINGLE_LABEL


def task_of_result(result: Mapping[str, Any]) -> Task:
    """Return the task whose metrics a result.json holds."""
    return next(task for task in (SINGLE_LABEL, MULTI_LABEL) if task.main_metric in result)
