"""The loss scale, against GradScaler."""

import pytest
import torch

from imtrain.training.amp import GROWTH_INTERVAL, LossScale, Precision


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_dynamic_scale_follows_grad_scaler():
    scale = LossScale("dynamic", Precision("fp16", torch.device("cpu")))
    reference, weight = torch.amp.GradScaler("cpu"), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for step in range(GROWTH_INTERVAL + 20):
        fails = step in (0, 1, 7)
        optimizer.zero_grad()
        reference.scale(weight * (torch.inf if fails else 1)).backward()
        reference.step(optimizer)
        reference.update()
        scale.update(torch.tensor(fails))
        assert scale.value == reference.get_scale()
