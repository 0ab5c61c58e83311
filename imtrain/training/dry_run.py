"""Forward and backward passes on noise before training, to set up DDP and to find the largest batch that fits."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from imtrain.distributed.comm import DistributedModel, ProcessGroup
from imtrain.models.inspect import probe_images
from imtrain.system.errors import UserError
from imtrain.system.hardware import job_memory
from imtrain.system.sizes import Size
from imtrain.training.amp import Precision
from imtrain.training.distillation import resize

USABLE_MEMORY = 0.8
# Each parameter also needs its gradient, two optimizer states, the EMA and the all-reduce buffer.
COPIES_PER_PARAMETER = 5


@dataclasses.dataclass(frozen=True)
class DryRun:
    model: nn.Module
    """Returns logits and a list of features. Its buffers and gradients are left as they were."""
    teacher: nn.Module | None
    precision: Precision
    comm: ProcessGroup
    loaded_size: Size
    student_size: Size

    @contextlib.contextmanager
    def restoring_model(self) -> Iterator[None]:
        before = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        self.model.train()
        yield
        self.model.zero_grad()
        for name, buffer in self.model.named_buffers():
            buffer.copy_(before.get(name, buffer))

    def step(self, batch_size: int = 2, model: DistributedModel | None = None) -> None:
        model = model or DistributedModel(self.model, self.comm)
        images = probe_images(self.model, self.loaded_size, batch_size).to(self.precision.input_dtype)
        with model.sync_gradients():
            with self.precision.autocast():
                teacher_output = self.teacher(images, self.student_size) if self.teacher else None
                logits, features = model(resize(images, self.student_size))
            torch.stack([output.float().mean() for output in (logits, *features)]).sum().backward()
        del teacher_output  # As in a real step, it takes up memory until here.

    def _peak_bytes(self, batch_size: int) -> int:
        if self.comm.device.type == "cuda":
            with self.restoring_model():
                self.step(batch_size)  # From here on the gradients exist, as they do with gradient accumulation.
                torch.cuda.reset_peak_memory_stats()
                self.step(batch_size)
            return torch.cuda.max_memory_allocated()
        # The CPU allocator has no statistics. Twice the tensors saved for backward leaves room for temporaries.
        saved_bytes = []

        def count(tensor: Tensor) -> Tensor:
            saved_bytes.append(tensor.nbytes)
            return tensor

        with self.restoring_model(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self.step(batch_size)
        return 2 * sum(saved_bytes)

    def max_batch_size(self) -> int:
        """Extrapolate from two small batches how many images fit in memory on every rank.

        Running out of memory on purpose would kill a CPU process, and can leave GPU memory fragmented.
        """
        device = self.comm.device
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else job_memory().free / self.comm.node.ranks
        parameter_bytes = 4 * sum(param.numel() for param in self.model.parameters())
        budget = USABLE_MEMORY * free - COPIES_PER_PARAMETER * parameter_bytes
        try:
            per_image = (self._peak_bytes(8) - self._peak_bytes(4)) / 4
            if device.type == "cuda" and per_image * 64 < budget:
                per_image = (self._peak_bytes(64) - self._peak_bytes(32)) / 32  # Here activations dominate the peak.
            batch_size = int(budget / max(per_image, 1))
        except torch.OutOfMemoryError:
            batch_size = 0
        batch_size = min(self.comm.gather(batch_size))
        if batch_size < 2:
            raise UserError("not even a small batch fits in memory. Choose a smaller model or --input_image_size.")
        return batch_size


def wrap_for_ddp(dry_run: DryRun, fp16_allreduce: bool) -> DistributedModel:
    """Wrap the dry run's model for the process group's back end."""
    model, comm = dry_run.model, dry_run.comm
    if comm.backend == "single":
        return DistributedModel(model, comm)
    params = [param for param in model.parameters() if param.requires_grad]
    in_gradient_order: list[Tensor] = []
    with dry_run.restoring_model(), contextlib.ExitStack() as hooks:
        for param in params:
            hooks.enter_context(param.register_post_accumulate_grad_hook(in_gradient_order.append))
        dry_run.step()
        has_unused_parameters = any(param.grad is None for param in params)
    wrapped = comm.wrap_model(model, fp16_allreduce, has_unused_parameters)
    # DDP rebuilds its buckets after its first step. Taking that step now keeps a resumed run's sums identical.
    with dry_run.restoring_model():
        dry_run.step(model=wrapped)
    if comm.size > 1:
        wrapped.measure_wait_after(in_gradient_order[-1])
    return wrapped
