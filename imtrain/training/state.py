"""Training state besides the model and the optimizer: progress, timing, batch-norm buffers and the EMA."""

import copy
import dataclasses
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.data.loader import DataLoader
from imtrain.distributed.comm import ProcessGroup, reduce_tensor
from imtrain.metrics import Metrics, has_diverged, ranking_key


@dataclasses.dataclass
class Progress:
    """How far training has come. The field names are keys in the checkpoint."""

    epoch: int
    """The current epoch, counted from 0."""
    position: int = 0
    """How many images of this epoch have been trained on."""
    seconds: float = 0
    """How long this epoch has taken so far."""
    waited_seconds: float = 0
    """How much of that time the device waited for data."""
    updates: int = 0
    lr: float = 0
    best_scores: Metrics = dataclasses.field(default_factory=dict)
    """The validation metrics of best.pth."""
    best_epoch: int = -1
    best_scored_on: str = ""
    """The fingerprint of the images on which those metrics were computed."""
    epochs_without_gain: int = 0

    @property
    def data_wait(self) -> float:
        return self.waited_seconds / self.seconds

    def __str__(self) -> str:
        return f"epoch {self.epoch + 1}, image {self.position}"

    def update_best(self, metrics: Metrics, fingerprint: str, best_metric: str) -> bool:
        """Record an epoch's validation metrics, and return whether they are the best so far."""
        best = self.best_scores
        is_better = not best or ranking_key(metrics, best_metric) > ranking_key(best, best_metric)
        is_best = is_better and not has_diverged(metrics)
        if is_best:
            self.best_scores, self.best_epoch = metrics, self.epoch
        self.best_scored_on = fingerprint
        # After resuming from an older checkpoint, the best epoch may be later than the current one.
        self.epochs_without_gain = max(0, self.epoch - self.best_epoch)
        return is_best

    def next_epoch(self) -> None:
        self.epoch += 1
        self.position = 0
        self.seconds = self.waited_seconds = 0

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class EpochTimes(NamedTuple):
    """How one rank spent an epoch, in seconds. After a resume, this covers only the rest of the epoch."""

    total: float
    waiting_for_ranks: float
    waiting_for_data: float


class EpochTimer:
    """Keeps the times in `Progress` up to date, continuing from those of a resumed epoch."""

    def __init__(self, progress: Progress, loader: DataLoader) -> None:
        self.progress, self.loader = progress, loader
        self.start()

    def _counters(self) -> EpochTimes:
        return EpochTimes(time.perf_counter(), self.loader.comm.waiting.seconds, self.loader.prefetcher.waited_seconds)

    def start(self) -> None:
        self.seconds_before, self.waited_before = self.progress.seconds, self.progress.waited_seconds
        self.at_start, self.times = self._counters(), EpochTimes(0, 0, 0)

    def tick(self) -> None:
        self.times = EpochTimes(*(now - then for now, then in zip(self._counters(), self.at_start, strict=True)))
        self.progress.seconds = self.seconds_before + self.times.total
        self.progress.waited_seconds = self.waited_before + self.times.waiting_for_data


class _TensorsByName:
    """Looks parameters or buffers up at each call, because a layer may replace its buffer with a new tensor."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self.places: list[tuple[dict[str, Any], str]] = []
        for path, _, name in (name.rpartition(".") for name in names):
            layer = model.get_submodule(path)
            self.places.append((layer._buffers if name in layer._buffers else layer._parameters, name))

    def __call__(self) -> list[Tensor]:
        return [tensors[name] for tensors, name in self.places]


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call for all tensors. A call for each would take longer than a small model's step on a GPU."""
    if targets:
        torch._foreach_copy_(targets, sources)


class BatchNormBuffers:
    """A model's running statistics, meaning all its saved floating-point buffers, handled as one flat tensor.

    Each rank has its own statistics until the end of the epoch.
    """

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        self.floats = _TensorsByName(model, [name for name, x in buffers.items() if x.is_floating_point()])
        counters = [name for name, x in buffers.items() if x.ndim == 0 and x.dtype == torch.int64]
        self.counters = _TensorsByName(model, counters)

        floats = [buffer.detach() for buffer in self.floats()]
        self.flat = torch.cat([buffer.flatten() for buffer in floats]) if floats else torch.zeros(0)
        chunks = self.flat.split([buffer.numel() for buffer in floats])
        self.views = [chunk.view(buffer.shape) for chunk, buffer in zip(chunks, floats, strict=True)]
        self.committed_floats = self.flat.clone()
        self.committed_counters = [counter.clone() for counter in self.counters()]

    @torch.no_grad()
    def read(self) -> Tensor:
        _copy_all(self.views, self.floats())
        return self.flat.clone()

    @torch.no_grad()
    def write(self, values: Tensor) -> None:
        self.flat.copy_(values)
        _copy_all(self.floats(), self.views)

    def commit(self) -> None:
        """Remember the current values, for a later rollback."""
        self.committed_floats = self.read()
        _copy_all(self.committed_counters, self.counters())

    def rollback(self) -> None:
        self.write(self.committed_floats)
        _copy_all(self.counters(), self.committed_counters)

    def rollback_if(self, condition: Tensor) -> None:
        """Roll the statistics back without waiting for the device. A non-finite value is always rolled back."""
        if self.views:
            current = self.read()
            self.write(torch.where(condition | ~current.isfinite(), self.committed_floats, current))

    def average(self, comm: ProcessGroup) -> None:
        if comm.size > 1:
            self.write(reduce_tensor(self.read().double(), comm, mean=True))


class EMA:
    """An exponential moving average of parameters and buffers, in fp32. Its decay warms up, to suit short runs."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.module = copy.deepcopy(model).float().eval().requires_grad_(False)
        self.decay, self.updates = decay, 0
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        self.averages = [tensor for _, tensor in tensors if tensor.is_floating_point()]
        self.sources = _TensorsByName(model, [name for name, tensor in tensors if tensor.is_floating_point()])
        # Integer buffers, such as num_batches_tracked, are copied.
        self.integers = [tensor for _, tensor in tensors if not tensor.is_floating_point()]
        self.integer_sources = _TensorsByName(model, [name for name, x in tensors if not x.is_floating_point()])

    @torch.no_grad()
    def update(self) -> None:
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(self.averages, [source.float() for source in self.sources()], 1 - decay)
        _copy_all(self.integers, self.integer_sources())
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"state_dict": self.module.state_dict(), "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["state_dict"])
        self.updates = state["updates"]
