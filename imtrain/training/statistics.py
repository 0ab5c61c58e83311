"""A module's running statistics, such as batch norm's. Each rank has its own until the epoch ends."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from imtrain.cluster.interface import Cluster, reduce_tensor
from imtrain.models.layers import Place


class Snapshot(NamedTuple):
    floats: Tensor
    counters: Tensor | None


def _is_counter(buffer: Tensor) -> bool:
    return buffer.ndim == 0 and buffer.dtype == torch.int64


class Statistics:
    """The saved floating-point buffers, handled as one flat tensor."""

    def __init__(self, module: nn.Module) -> None:
        saved = module.state_dict().keys()
        names = [name for name, buffer in module.named_buffers() if name in saved and buffer.is_floating_point()]
        self.places = [Place.of(module, name) for name in names]
        counters = [name for name, buffer in module.named_buffers() if name in saved and _is_counter(buffer)]
        self.counters = [Place.of(module, name) for name in counters]

    def read(self) -> Tensor:
        if not self.places:
            return torch.zeros(0)
        return torch.cat([place.tensor().detach().flatten() for place in self.places])

    @torch.no_grad()
    def write(self, flat: Tensor) -> None:
        if buffers := [place.tensor() for place in self.places]:
            parts = flat.to(buffers[0].device).split([buffer.numel() for buffer in buffers])
            shaped = [part if b.ndim == 1 else part.view(b.shape) for part, b in zip(parts, buffers, strict=True)]
            torch._foreach_copy_(buffers, shaped)

    def snapshot(self) -> Snapshot:
        counters = torch.stack([place.tensor() for place in self.counters]) if self.counters else None
        return Snapshot(self.read(), counters)

    def go_back_to(self, before: Snapshot) -> None:
        """As if the batches since then had not been run."""
        self.write(before.floats)
        if before.counters is not None:
            torch._foreach_copy_([place.tensor() for place in self.counters], list(before.counters))

    def undo_if(self, failed: Tensor, before: Snapshot) -> None:
        """Go back to `before` after a failed update, and wherever a value is not finite."""
        if self.places:
            now = self.read()
            self.write(torch.where(failed | ~now.isfinite(), before.floats, now))

    def average(self, cluster: Cluster) -> None:
        if cluster.size > 1:
            self.write(reduce_tensor(self.read().double(), cluster, mean=True))
