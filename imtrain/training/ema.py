"""Averaged weights."""

import copy
from typing import Any

import torch
from torch import nn

from imtrain.models.inspect import TensorRef


class EMA:
    """An fp32 average of weights and buffers. The decay starts low, so that it serves short runs too."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.module = copy.deepcopy(model).float().eval().requires_grad_(False)
        self.decay, self.updates = decay, 0
        own = [*self.module.named_parameters(), *self.module.named_buffers()]
        self.averages = [tensor for _, tensor in own if tensor.is_floating_point()]
        self.sources = [TensorRef.of(model, name) for name, tensor in own if tensor.is_floating_point()]
        # Whole numbers, such as batch norm's count of batches, are copied.
        self.counters = [tensor for _, tensor in own if not tensor.is_floating_point()]
        self.counter_sources = [TensorRef.of(model, name) for name, tensor in own if not tensor.is_floating_point()]

    @torch.no_grad()
    def update(self) -> None:
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(self.averages, [place.tensor().float() for place in self.sources], 1 - decay)
        if self.counters:
            torch._foreach_copy_(self.counters, [place.tensor() for place in self.counter_sources])
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"state_dict": self.module.state_dict(), "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["state_dict"])
        self.updates = state["updates"]
