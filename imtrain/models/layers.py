"""What kind a layer is, told by its type and never by its name, and the settings that go by kind."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from imtrain.system.errors import UserError


def is_norm_layer(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)


def last_weighted_layer(model: nn.Module) -> str | None:
    """The name of the last linear or convolution layer."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return names[-1] if names else None


def set_batch_norm(model: nn.Module, momentum: float | None = None, eps: float | None = None) -> None:
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.momentum = layer.momentum if momentum is None else momentum
            layer.eps = layer.eps if eps is None else eps


def initialise(model: nn.Module, method: str) -> None:
    if method == "custom":
        init_parameters = getattr(model, "init_parameters", None)
        if init_parameters is None:
            raise UserError("--weight_init custom needs a model with init_parameters(). Add one, or drop the flag.")
        with torch.no_grad():
            init_parameters()
    elif method != "None":
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                if method == "xavier":
                    nn.init.xavier_normal_(layer.weight)
                else:
                    nn.init.kaiming_normal_(layer.weight, a=0.25)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


class Place(NamedTuple):
    """Where a model keeps a tensor. A layer may replace its buffer with a new tensor at any step."""

    layer: nn.Module
    attribute: str

    @classmethod
    def of(cls, model: nn.Module, name: str) -> "Place":
        layer, _, attribute = name.rpartition(".")
        return cls(model.get_submodule(layer), attribute)

    def tensor(self) -> torch.Tensor:
        return getattr(self.layer, self.attribute)
