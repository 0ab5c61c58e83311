"""Losses on the labels. Each takes logits and targets."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LabelSmoothLoss(nn.Module):
    """Cross entropy for class indices or soft targets. The true class gets 1 - smoothing, and the others the rest."""

    def __init__(self, smoothing: float = 0.0, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be mean, sum or none, not {reduction!r}")
        self.smoothing, self.reduction = smoothing, reduction

    def soft_targets(self, logits: Tensor, target: Tensor) -> Tensor:
        soft = target if target.ndim == 2 else torch.zeros_like(logits).scatter_(1, target[:, None], 1.0)
        if not self.smoothing:
            return soft
        off_value = self.smoothing / (logits.shape[1] - 1)
        return soft * (1 - self.smoothing - off_value) + off_value

    def per_image(self, logits: Tensor, target: Tensor) -> Tensor:
        target = self.soft_targets(logits, target) if self.smoothing else target
        return F.cross_entropy(logits, target, reduction="none")

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        losses = self.per_image(logits, target)
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()


class BinaryLoss(LabelSmoothLoss):
    """Binary cross entropy on the same single-label targets, averaged over the classes (--bce_loss)."""

    def __init__(self, smoothing: float = 0.0, reduction: str = "mean", threshold: float | None = None) -> None:
        super().__init__(smoothing, reduction)
        self.threshold = threshold

    def per_image(self, logits: Tensor, target: Tensor) -> Tensor:
        target = self.soft_targets(logits, target)
        if self.threshold is not None:
            target = (target > self.threshold).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(1)


class ClassWeighted(nn.Module):
    """Weights a per-image loss so that all classes count equally. Over an epoch, the weights have a mean of 1."""

    weights: Tensor

    def __init__(self, loss: nn.Module, class_counts: np.ndarray) -> None:
        super().__init__()
        self.loss = loss
        weights = class_counts.sum() / (np.count_nonzero(class_counts) * np.maximum(1, class_counts))
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        weights = (target * self.weights).sum(1) if target.ndim == 2 else self.weights[target]
        return weights * self.loss(logits, target)


class MultiLabelLoss(nn.Module):
    """Binary cross entropy for each image, averaged over the classes."""

    weights: Tensor | None

    def __init__(
        self, smoothing: float = 0.0, threshold: float | None = None, class_frequencies: np.ndarray | None = None
    ) -> None:
        """With `class_frequencies`, each class's positive images count as much in total as its negative ones."""
        super().__init__()
        self.smoothing, self.threshold = smoothing, threshold
        weights = None
        if class_frequencies is not None:
            fractions = np.stack([1 - class_frequencies, class_frequencies])
            weights = torch.tensor(np.divide(0.5, fractions, out=np.ones_like(fractions), where=fractions > 0)).float()
        self.register_buffer("weights", weights)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        target, weights = target.to(logits.dtype), None
        if self.weights is not None:
            negative_weight, positive_weight = self.weights.to(target.dtype)
            weights = negative_weight.lerp(positive_weight, target)
        target = target * (1 - 2 * self.smoothing) + self.smoothing
        if self.threshold is not None:
            target = (target > self.threshold).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, target, weights, reduction="none").mean(1)
