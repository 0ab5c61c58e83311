"""Trial steps before training: they leave no trace, and show which weights get gradients and what fits in memory."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from imtrain.distributed.comm import ProcessGroup, Replica
from imtrain.models.inspect import probe_images
from imtrain.system.errors import UserError
from imtrain.system.hardware import job_memory
from imtrain.system.sizes import Size
from imtrain.training.amp import Precision

USABLE_SHARE = 0.8
# For each trained weight: its gradient, two optimizer states, the EMA and the reduction's buffer.
COPIES_OF_WEIGHTS = 5


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    objective: nn.Module
    precision: Precision
    load_size: Size
    size: Size
    tags: int = 0
    """With --multi_label, the number of classes."""

    @contextlib.contextmanager
    def _no_trace(self) -> Iterator[None]:
        before = {name: buffer.clone() for name, buffer in self.objective.named_buffers()}
        self.objective.train()
        yield
        self.objective.zero_grad()
        for name, buffer in self.objective.named_buffers():
            buffer.copy_(before.get(name, buffer))

    def _step(self, replica: Replica, count: int = 2) -> None:
        images = probe_images(self.objective, self.load_size, count).to(self.precision.input_type)
        targets = torch.zeros(count, dtype=torch.int64, device=images.device)
        if self.tags:
            targets = torch.zeros(count, self.tags, device=images.device)
        with replica.batch(0, 1):
            with self.precision.autocast():
                outcome = replica.module(images, targets, self.size)
            replica.backward(outcome.loss.mean())

    def replicate(self, comm: ProcessGroup, fp16: bool) -> Replica:
        """DDP regroups its gradients after its first step. With that step behind it, a resumed run sums alike."""
        if comm.backend == "single":
            return Replica(self.objective)
        with self._no_trace():
            self._step(Replica(self.objective))
            has_unused = any(weight.requires_grad and weight.grad is None for weight in self.objective.parameters())
        replica = comm.replicate(self.objective, fp16, has_unused)
        with self._no_trace():
            self._step(replica)
        return replica

    def _peak_bytes(self, count: int) -> int:
        if self.precision.device.type == "cuda":
            with self._no_trace():
                self._step(Replica(self.objective), count)  # The gradients exist from here on, as in accumulation.
                torch.cuda.reset_peak_memory_stats()
                self._step(Replica(self.objective), count)
            return torch.cuda.max_memory_allocated()
        # A CPU keeps no count. Twice what backward keeps leaves room for the temporaries.
        kept = []

        def note(tensor: Tensor) -> Tensor:
            kept.append(tensor.nbytes)
            return tensor

        with self._no_trace(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self._step(Replica(self.objective), count)
        return 2 * sum(kept)

    def largest_batch(self, comm: ProcessGroup) -> int:
        """How many images fit on every rank, from the memory of two small trial batches.

        Running out of memory on purpose would end a CPU process, and can leave a GPU's memory in pieces.
        """
        few, more = 4, 8
        device = self.precision.device
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else job_memory().free / comm.node.ranks
        fixed = COPIES_OF_WEIGHTS * 4 * sum(weight.numel() for weight in self.objective.parameters())
        try:
            per_image = (self._peak_bytes(more) - self._peak_bytes(few)) / (more - few)
            if device.type == "cuda" and per_image * 64 < USABLE_SHARE * free - fixed:
                per_image = (self._peak_bytes(64) - self._peak_bytes(32)) / 32  # Here activations set the peak.
            fitting = int((USABLE_SHARE * free - fixed) / max(per_image, 1))
        except torch.OutOfMemoryError:
            fitting = 0
        fitting = min(comm.gather(fitting))
        if fitting < 2:
            raise UserError("not even a small batch fits in memory. Choose a smaller model or --input_image_size.")
        return fitting
