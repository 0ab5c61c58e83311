"""Losses and metrics, against torch and timm."""

import numpy as np
import pytest
import timm.utils
import torch
import torch.nn.functional as F
from sklearn.utils import compute_class_weight
from timm.loss import BinaryCrossEntropy

from imtrain.losses import BinaryLoss, ClassWeighted
from utils import AverageMeter, LabelSmoothLoss, Metric, accuracy


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_label_smoothing_gives_the_stated_value():
    logits = torch.tensor([[2, 0.5, -1, 0], [0, 1, 3, -2]])
    assert LabelSmoothLoss(0.1)(logits, torch.tensor([0, 1])).item() == pytest.approx(1.4006, abs=5e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("eps", [0, 0.2])
def test_label_smoothing_agrees_with_torch(reduction, eps):
    logits = torch.randn(9, 5)
    for target in torch.randint(5, (9,)), torch.randn(9, 5).softmax(1):
        wanted = F.cross_entropy(logits, target, reduction=reduction, label_smoothing=eps * 5 / 4)
        torch.testing.assert_close(LabelSmoothLoss(eps, reduction)(logits, target), wanted)


@pytest.mark.parametrize("threshold", [None, 0.2])
def test_binary_loss_agrees_with_timm(threshold):
    logits, hard, mixed = torch.randn(9, 5), torch.randint(5, (9,)), torch.randn(9, 5).softmax(1)
    for eps, target in (0.1, hard), (0, mixed):
        wanted = BinaryCrossEntropy(eps * 5 / 4, threshold)(logits, target)
        torch.testing.assert_close(BinaryLoss(eps, threshold=threshold)(logits, target), wanted)


def test_accuracy_agrees_with_timm_and_breaks_ties_like_argmax():
    logits, labels = torch.randn(200, 8), torch.randint(8, (200,))
    assert np.allclose(accuracy(logits, labels, (1, 5)), timm.utils.accuracy(logits, labels, (1, 5)))
    tied = logits.round()
    assert accuracy(tied, labels)[0] == 100 * (tied.argmax(1) == labels).double().mean()
    assert accuracy(logits[:, :3], labels % 3, (5,)) == [100]
    assert accuracy(logits * torch.nan, labels, (1, 5)) == [0, 0]


def test_means_are_weighted_by_sample():
    metric, meter = Metric("loss"), AverageMeter("recall")
    metric.update(torch.tensor(1.0), 3)
    metric.update(5.0, 1)
    meter.update([1, np.nan], np.array([3, 0]))
    meter.update([5, 2], np.array([1, 4]))
    assert metric.avg == 2 and meter.avg.tolist() == [2, 2] and meter.val.tolist() == [5, 2]


def test_means_go_by_name_whatever_their_order_and_a_missing_one_counts_as_zero():
    metric, resumed = Metric(), Metric()
    metric.update({"a": torch.tensor(1.0), "b": torch.tensor(10.0)}, 1)
    metric.update({"a": torch.tensor(torch.nan)}, 0)
    resumed.load_state_dict(metric.state_dict())
    resumed.update({"c": torch.tensor(4.0), "b": torch.tensor(2.0)}, 3)
    assert resumed.read() == {"a": 0.25, "b": 4, "c": 3}


def test_class_weights_are_scikit_learns_and_weigh_as_torch_does():
    labels, logits = torch.tensor([0] * 6 + [1] * 3 + [2]), torch.randn(10, 3)
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels.numpy())).float()
    loss = ClassWeighted(LabelSmoothLoss(reduction="none"), np.bincount(labels))
    for target in labels, F.one_hot(labels).float():
        torch.testing.assert_close(loss(logits, target).mean(), F.cross_entropy(logits, labels, weights))
