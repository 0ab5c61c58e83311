"""A module's running statistics, such as batch norm's. Each rank has its own until the epoch ends."""

import torch
from torch import Tensor, nn

from imtrain.cluster.interface import Cluster, reduce_tensor
from imtrain.models.layers import Place


class Statistics:
    """The saved floating-point buffers, handled as one flat tensor."""

    def __init__(self, module: nn.Module) -> None:
        saved = module.state_dict().keys()
        names = [name for name, buffer in module.named_buffers() if name in saved and buffer.is_floating_point()]
        self.places = [Place.of(module, name) for name in names]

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

    def undo_if(self, failed: Tensor, before: Tensor) -> None:
        """Go back to `before` after a failed update, and wherever a value is not finite."""
        if self.places:
            now = self.read()
            self.write(torch.where(failed | ~now.isfinite(), before, now))

    def average(self, cluster: Cluster) -> None:
        if cluster.size > 1:
            self.write(reduce_tensor(self.read().double(), cluster, mean=True))
