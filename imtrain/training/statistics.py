"""A module's running statistics, such as batch norm's. Each rank has its own until the epoch ends."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.distributed.comm import ProcessGroup, reduce_tensor
from imtrain.models.inspect import TensorRef


class Snapshot(NamedTuple):
    floats: Tensor
    counters: Tensor


class _FlatCopy:
    """Copies many buffers to and from one flat tensor. A call for each buffer would keep a small model's GPU idle."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        self.places = [TensorRef.of(module, name) for name in names]
        buffers = self._buffers()
        self.flat = torch.cat([buffer.detach().flatten() for buffer in buffers]) if buffers else torch.zeros(0)
        parts = self.flat.split([buffer.numel() for buffer in buffers]) if buffers else []
        self.views = [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)]

    def _buffers(self) -> list[Any]:
        return [layer._buffers[name] for layer, name in self.places]

    @torch.no_grad()
    def read(self) -> Tensor:
        if self.places:
            torch._foreach_copy_(self.views, self._buffers())
        return self.flat.clone()

    @torch.no_grad()
    def write(self, values: Tensor) -> None:
        if self.places:
            self.flat.copy_(values)
            torch._foreach_copy_(self._buffers(), self.views)


class Statistics:
    """The saved floating-point buffers, handled as one flat tensor."""

    def __init__(self, module: nn.Module) -> None:
        saved = module.state_dict().keys()
        buffers = {name: buffer for name, buffer in module.named_buffers() if name in saved}
        self.floats = _FlatCopy(module, [name for name, buffer in buffers.items() if buffer.is_floating_point()])
        counters = [name for name, buffer in buffers.items() if buffer.ndim == 0 and buffer.dtype == torch.int64]
        self.counters = _FlatCopy(module, counters)

    def read(self) -> Tensor:
        return self.floats.read()

    def write(self, flat: Tensor) -> None:
        self.floats.write(flat)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.floats.read(), self.counters.read())

    def go_back_to(self, before: Snapshot) -> None:
        """As if the batches since then had not been run."""
        self.floats.write(before.floats)
        self.counters.write(before.counters)

    def undo_if(self, failed: Tensor, before: Snapshot) -> None:
        """Go back to `before` after a failed update, and wherever a value is not finite."""
        if self.floats.places:
            now = self.read()
            self.write(torch.where(failed | ~now.isfinite(), before.floats, now))

    def average(self, comm: ProcessGroup) -> None:
        if comm.size > 1:
            self.write(reduce_tensor(self.read().double(), comm, mean=True))
