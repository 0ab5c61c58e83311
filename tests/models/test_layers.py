"""imtrain's replacement layers give the same results as torch's."""

import copy

import pytest
import timm.utils
import torch

from imtrain.distributed.comm import ProcessGroup
from imtrain.distributed.sync_bn import _SyncedBatchNorm
from imtrain.models.build import SmallMapConv2d


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outputs_gradients_and_buffers(model, images):
    logits = model(images)
    logits.square().sum().backward()
    return logits, [parameter.grad for parameter in model.parameters()], list(model.buffers())


def test_synced_batch_norm_leaves_timms_fused_layers_unchanged():
    model, images = timm.create_model("test_efficientnet", num_classes=4), torch.randn(8, 3, 64, 64)
    assert any(isinstance(layer, timm.layers.BatchNormAct2d) for layer in model.modules())
    expected = outputs_gradients_and_buffers(copy.deepcopy(model), images)
    with _SyncedBatchNorm(ProcessGroup()):
        actual = outputs_gradients_and_buffers(model, images)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (1, 2), (3, 3)])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_small_map_convolution_equals_conv2d(shape, stride):
    conv, images = torch.nn.Conv2d(4, 6, 3, stride, 1), torch.randn(5, 4, *shape)
    expected = outputs_gradients_and_buffers(copy.deepcopy(conv), images)
    conv.__class__ = SmallMapConv2d
    torch.testing.assert_close(outputs_gradients_and_buffers(conv, images), expected)
