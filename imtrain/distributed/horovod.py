"""The Horovod back end."""

import logging
import os
import time
from functools import partial

import torch
from torch import Tensor, nn

from imtrain.distributed.comm import Pending, ProcessGroup, Replica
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
NAP_SECONDS = 1e-4


def _wait(handle: int, is_on_gpu: bool = False) -> None:
    """Horovod's own wait spins, and on a CPU takes the core from the thread that it waits for."""
    while not is_on_gpu and not hvd.poll(handle):
        time.sleep(NAP_SECONDS)
    hvd.synchronize(handle)


class _Bucket:
    """Some weights' gradients in one flat tensor, which Horovod sums in place.

    Its own fusion would copy them twice, and goes by timing, so that the sums' last bits would differ from run to run.
    """

    def __init__(self, name: str, weights: list[Tensor], fp16: bool) -> None:
        self.name, self.weights = name, weights
        sizes = [weight.numel() for weight in weights]
        self.flat = weights[0].new_zeros(sum(sizes), dtype=torch.float16 if fp16 else weights[0].dtype)
        layouts = [torch.empty_like(weight, device="meta") for weight in weights]  # Horovod refuses channels_last.
        self.views = [
            part.as_strided(x.shape, x.stride()) for part, x in zip(self.flat.split(sizes), layouts, strict=True)
        ]
        self.ready = 0
        self.handle: int | None = None

    @torch.no_grad()
    def send(self) -> None:
        for weight, view in zip(self.weights, self.views, strict=True):
            if weight.grad is None:  # Another rank may have used it.
                view.zero_()
            else:
                torch.div(weight.grad, hvd.size(), out=view)
        self.handle = hvd.allreduce_async_(self.flat, name=self.name, op=hvd.Sum)

    def receive(self) -> None:
        assert self.handle is not None
        _wait(self.handle, self.flat.is_cuda)
        for weight, view in zip(self.weights, self.views, strict=True):
            weight.grad = view.to(weight.dtype)
        self.ready, self.handle = 0, None


class _HorovodReplica(Replica):
    """Each bucket leaves as soon as the backward pass has filled it."""

    def __init__(self, module: nn.Module, comm: ProcessGroup, fp16: bool) -> None:
        super().__init__(module, comm)
        groups: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        size = 0
        for weight in reversed([weight for weight in module.parameters() if weight.requires_grad]):
            size += weight.nbytes
            groups.setdefault((size // BUCKET_BYTES, weight.dtype), []).append(weight)
        self.buckets = [_Bucket(f"gradients.{key}", weights, fp16) for key, weights in groups.items()]
        for bucket in self.buckets:
            for member in bucket.weights:
                member.register_post_accumulate_grad_hook(partial(self._note_gradient, bucket))

    def _note_gradient(self, bucket: _Bucket, weight: Tensor) -> None:
        if bucket.handle is not None:
            raise UserError("a weight got two gradients in one pass. Use checkpointing with use_reentrant=False.")
        bucket.ready += self.reduces
        if bucket.ready == len(bucket.weights):
            bucket.send()

    def wait_for_gradients(self) -> None:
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
            # Its thread asks the other ranks for work every millisecond, which takes a tenth of a core.
            # Each synchronised batch norm waits for its next round.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "2" if sync_bn else "5")
        init()
        self.rank, self.size = hvd.rank(), hvd.size()
        if self.size != launch.size:
            raise UserError(f"Horovod sees {self.size} of the {launch.size} processes. Start them with horovodrun.")

    def settle(self, gpu: int | None, cpu_only: bool = False) -> None:
        super().settle(gpu, cpu_only)
        if self.device.type == "cuda" and not hvd.cuda_built():
            raise UserError(f"this Horovod was built without CUDA. {INSTALL} where nvcc is, or start with torchrun.")
        if self.device.type == "cuda" and self.size > 1 and self.is_main and not hvd.nccl_built():
            log.warning("This Horovod has no NCCL, so gradients travel through the host, which is slow. %s.", INSTALL)

    # Every collective has a name: unnamed ones are matched by a counter, which uneven work puts out of step.
    def sum_(self, tensor: Tensor) -> Tensor:
        name = f"sum.{tensor.device.type}.{tensor.dtype}.{tensor.numel()}"
        _wait(hvd.allreduce_async_(tensor, name=name, op=hvd.Sum), tensor.is_cuda)
        return tensor

    def start_sum_(self, tensor: Tensor) -> Pending:
        handle = hvd.allreduce_async_(tensor, name=f"vote.{tensor.numel()}", op=hvd.Sum)
        return Pending(partial(hvd.poll, handle), partial(_wait, handle))

    def gather[T](self, value: T) -> list[T]:
        return hvd.allgather_object(value, name="gather")

    def broadcast_(self, tensor: Tensor) -> None:
        hvd.broadcast_(tensor, 0, name="broadcast")

    def replicate(self, module: nn.Module, fp16: bool, has_unused: bool) -> Replica:
        return _HorovodReplica(module, self, fp16) if self.size > 1 else Replica(module, self)

    def close(self) -> None:
        hvd.shutdown()
