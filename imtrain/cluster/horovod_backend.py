"""The cluster interface on Horovod."""

import contextlib
import logging
import os
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from imtrain.cluster.interface import Cluster, Pending, Replica
from imtrain.cluster.launchers import Launch
from imtrain.system.errors import UserError

INSTALL = "Run bash launch/install_horovod.sh"
try:
    import horovod.torch as hvd
    from horovod.torch import init  # Missing if the extension was built for another torch.
except ImportError as error:
    raise UserError(f"Horovod is not installed for this torch. {INSTALL}, or start with torchrun.") from error

log = logging.getLogger("imtrain")
T = TypeVar("T")
GROUP_BYTES = 16 * 2**20


class _DenseCompression:
    """Horovod refuses channels_last tensors, so it is handed a view of the same memory that it takes as contiguous."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def compress(self, gradient: Tensor) -> tuple[Tensor, Any]:
        order = sorted(range(gradient.ndim), key=gradient.stride, reverse=True)
        compressed, context = self.inner.compress(gradient.permute(order))
        return compressed, (context, gradient.shape, gradient.stride())

    def decompress(self, compressed: Tensor, context: Any) -> Tensor:
        inner_context, shape, strides = context
        return self.inner.decompress(compressed, inner_context).as_strided(shape, strides)


class _HorovodReplica(Replica):
    def __init__(self, module: nn.Module, cluster: Cluster, fp16: bool) -> None:
        super().__init__(module, cluster)
        named = [(name, weight) for name, weight in module.named_parameters() if weight.requires_grad]
        # Fixed groups, as Horovod's own fusion goes by timing, and with it the order of the sums and their last bits.
        groups: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        size = 0
        for _, weight in reversed(named):
            size += weight.nbytes
            groups.setdefault((size // GROUP_BYTES, weight.dtype), []).append(weight)
        # This optimizer only reduces and never steps: the real one may hold master weights, which get no gradients.
        self.reducer = hvd.DistributedOptimizer(
            torch.optim.SGD([weight for _, weight in named]),
            named,
            _DenseCompression(hvd.Compression.fp16 if fp16 else hvd.Compression.none),
            groups=list(groups.values()),
        )

    def batch(self, number: int, total: int) -> contextlib.AbstractContextManager[Any]:
        if number == 0:
            self.reducer.set_backward_passes_per_step(total)
        return super().batch(number, total)

    def wait_for_gradients(self) -> None:
        self.reducer.synchronize()


class HorovodCluster(Cluster):
    backend = "horovod"

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__()
        if launch.launcher == "mpirun" and not hvd.mpi_built():
            raise UserError(f"this Horovod has no MPI. {INSTALL} with Open MPI's headers, or use --dist_mode mpi.")
        seconds = max(2, round(timeout))
        os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = str(min(60, seconds // 2))
        os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(seconds)
        os.environ["HOROVOD_DISABLE_GROUP_FUSION"] = "1"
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
        return hvd.allreduce_(tensor, name=f"sum.{tensor.device.type}.{tensor.dtype}.{tensor.numel()}", op=hvd.Sum)

    def start_sum_(self, tensor: Tensor) -> Pending:
        handle = hvd.allreduce_async_(tensor, name=f"vote.{tensor.numel()}", op=hvd.Sum)
        return Pending(partial(hvd.poll, handle), partial(hvd.synchronize, handle))

    def gather(self, value: T) -> list[T]:
        return hvd.allgather_object(value, name="gather")

    def broadcast_(self, tensor: Tensor) -> None:
        hvd.broadcast_(tensor, 0, name="broadcast")

    def replicate(self, module: nn.Module, fp16: bool, has_unused: bool) -> Replica:
        return _HorovodReplica(module, self, fp16)

    def close(self) -> None:
        hvd.shutdown()
