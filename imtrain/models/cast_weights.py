"""Autocast converts every weight at every call, which is a quarter of the time for one image. This does it once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Weights = list[Tensor | None]


class CastWeights:
    """The outputs stay the same, bit for bit, for as long as nothing changes the model's weights."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.layers: list[nn.Module] = []
        for layer in model.modules():
            if compute := _plain_function(layer):
                stored = [layer.get_parameter("weight"), getattr(layer, "bias", None)]
                cast = [each if each is None else each.detach().to(dtype) for each in stored]
                layer.forward = partial(_forward, compute, stored, cast)
                self.layers.append(layer)

    def remove(self) -> None:
        while self.layers:
            del self.layers.pop().forward


def _plain_function(layer: nn.Module) -> Callable[..., Tensor] | None:
    """Not for a subclass, which may compute with its weights in fp32 first."""
    if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
        settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        return partial(nn.functional.conv2d, **settings)
    return nn.functional.linear if type(layer) is nn.Linear else None


def _forward(compute: Callable[..., Tensor], stored: Weights, cast: Weights, inputs: Tensor) -> Tensor:
    # A model may switch autocast off for a part of itself.
    return compute(inputs, *(cast if torch.is_autocast_enabled(inputs.device.type) else stored))
