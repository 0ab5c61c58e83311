"""The loss scale, against GradScaler."""

import torch

from imtrain.training.amp import GROWTH_INTERVAL, GradScaler, Precision
from imtrain.training.state import BatchNormBuffers


def test_the_dynamic_scale_and_the_skipped_steps_follow_torchs_grad_scaler():
    models = [torch.nn.ParameterList([torch.zeros(1)]) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    ours = GradScaler("dynamic", Precision("fp16", torch.device("cpu")), models[0], {}, BatchNormBuffers(models[0]))
    reference = torch.amp.GradScaler("cpu")
    for step in range(GROWTH_INTERVAL + 20):
        for scaler, model, optimizer in zip((ours, reference), models, optimizers, strict=True):
            scaler.scale(model[0].sum() * (torch.inf if step in (0, 1, 7) else 1)).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert ours.loss_scale == reference.get_scale() and models[0][0] == models[1][0]
    assert ours.skipped_updates == 3
