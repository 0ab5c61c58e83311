"""The Horovod back end."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from imtrain.distributed.comm import DistributedModel, ProcessGroup, Work
from imtrain.distributed.launch import Launch
from imtrain.system.errors import UserError

INSTALL = "Run bash launch/install_horovod.sh"
try:
    import horovod.torch as hvd
    from horovod.torch import init  # Missing if the extension was built for another torch.
except ImportError as error:
    raise UserError(f"Horovod is not installed for this torch. {INSTALL}, or start with torchrun.") from error

log = logging.getLogger("imtrain")
BUCKET_BYTES = 16 * 2**20
POLL_SECONDS = 1e-4


def _wait(handle: int, is_on_gpu: bool = False) -> None:
    """Sleep until a collective is done. Horovod's busy wait would take a CPU core from its own background thread."""
    while not is_on_gpu and not hvd.poll(handle):
        time.sleep(POLL_SECONDS)
    hvd.synchronize(handle)


class _Bucket:
    """The gradients of several parameters in one flat tensor, which Horovod sums in place.

    Horovod's tensor fusion would copy them twice. It also depends on timing, so results would not be reproducible.
    """

    def __init__(self, name: str, params: list[Tensor], fp16: bool) -> None:
        self.name, self.params = name, params
        sizes = [param.numel() for param in params]
        self.flat = params[0].new_zeros(sum(sizes), dtype=torch.float16 if fp16 else params[0].dtype)
        layouts = [torch.empty_like(param, device="meta") for param in params]  # Horovod rejects channels_last.
        self.views = [
            part.as_strided(x.shape, x.stride()) for part, x in zip(self.flat.split(sizes), layouts, strict=True)
        ]
        self.ready = 0
        self.handle: int | None = None

    @torch.no_grad()
    def send(self) -> None:
        for param, view in zip(self.params, self.views, strict=True):
            if param.grad is None:  # Another rank may have used it.
                view.zero_()
            else:
                torch.div(param.grad, hvd.size(), out=view)
        self.handle = hvd.allreduce_async_(self.flat, name=self.name, op=hvd.Sum)

    def receive(self) -> None:
        assert self.handle is not None
        _wait(self.handle, self.flat.is_cuda)
        for param, view in zip(self.params, self.views, strict=True):
            param.grad = view.to(param.dtype)
        self.ready, self.handle = 0, None


class _HorovodModel(DistributedModel):
    """Starts the all-reduce of each bucket as soon as the backward pass has filled it."""

    def __init__(self, module: nn.Module, comm: ProcessGroup, fp16: bool) -> None:
        super().__init__(module, comm)
        groups: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        size = 0
        for param in reversed([param for param in module.parameters() if param.requires_grad]):
            size += param.nbytes
            groups.setdefault((size // BUCKET_BYTES, param.dtype), []).append(param)
        self.buckets = [_Bucket(f"gradients.{key}", params, fp16) for key, params in groups.items()]
        for bucket in self.buckets:
            for tensor in bucket.params:
                tensor.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))

    def _on_gradient(self, bucket: _Bucket, param: Tensor) -> None:
        if bucket.handle is not None:
            raise UserError("a parameter got two gradients in one pass. Use checkpointing with use_reentrant=False.")
        bucket.ready += self.is_syncing
        if bucket.ready == len(bucket.params):
            bucket.send()

    @contextlib.contextmanager
    def _backend_context(self) -> Iterator[None]:
        yield
        if not self.is_syncing:
            return
        for bucket in self.buckets:
            if bucket.handle is None:
                bucket.send()
        for bucket in self.buckets:
            bucket.receive()


class HorovodProcessGroup(ProcessGroup):
    backend = "horovod"

    def __init__(self, launch: Launch, timeout: float, sync_bn: bool) -> None:
        super().__init__()
        if launch.launcher == "mpirun" and not hvd.mpi_built():
            raise UserError(f"this Horovod has no MPI. {INSTALL} with Open MPI's headers, or use --dist_mode mpi.")
        seconds = max(2, round(timeout))
        os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = str(min(60, seconds // 2))
        os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(seconds)
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
        if not torch.cuda.is_available():
            # Horovod's thread polls the other ranks every millisecond, which costs a tenth of a core.
            # Each synchronised batch norm waits for the next cycle, so --sync_bn gets a shorter one.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "2" if sync_bn else "5")
        init()
        self.rank, self.size = hvd.rank(), hvd.size()
        if self.size != launch.size:
            raise UserError(f"Horovod sees {self.size} of the {launch.size} processes. Start them with horovodrun.")

    def assign_devices(self, gpu: int | None, cpu_only: bool = False) -> None:
        super().assign_devices(gpu, cpu_only)
        if self.device.type == "cuda" and not hvd.cuda_built():
            raise UserError(f"this Horovod was built without CUDA. {INSTALL} where nvcc is, or start with torchrun.")
        if self.device.type == "cuda" and self.size > 1 and self.is_main and not hvd.nccl_built():
            log.warning(
                "This Horovod has no NCCL, so gradients are copied through the CPU, which is slow. %s.", INSTALL
            )

    # Every collective has a name: unnamed ones are matched by a counter, which breaks when ranks do unequal work.
    def all_reduce(self, tensor: Tensor) -> Tensor:
        name = f"sum.{tensor.device.type}.{tensor.dtype}.{tensor.numel()}"
        _wait(hvd.allreduce_async_(tensor, name=name, op=hvd.Sum), tensor.is_cuda)
        return tensor

    def all_reduce_async(self, tensor: Tensor) -> Work:
        handle = hvd.allreduce_async_(tensor, name=f"flags.{tensor.numel()}", op=hvd.Sum)
        return Work(tensor, partial(hvd.poll, handle), partial(_wait, handle))

    def gather[T](self, value: T) -> list[T]:
        return hvd.allgather_object(value, name="gather")

    def broadcast_tensor(self, tensor: Tensor) -> None:
        hvd.broadcast_(tensor, 0, name="broadcast")

    def wrap_model(self, module: nn.Module, fp16_allreduce: bool, has_unused_parameters: bool) -> DistributedModel:
        return _HorovodModel(module, self, fp16_allreduce) if self.size > 1 else DistributedModel(module, self)

    def close(self) -> None:
        hvd.shutdown()
