"""The cluster interface on torch.distributed."""

import contextlib
import logging
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from imtrain.cluster.interface import Cluster, Pending, Replica
from imtrain.cluster.launchers import Launch, set_meeting_point
from imtrain.cluster.meeting import meet
from imtrain.system.errors import UserError

log = logging.getLogger("imtrain")
# Otherwise Gloo's thread may be the last to hold it, and abort the process if it lets go while Python shuts down.
_LAST_WORK: list[Any] = []


class _DdpReplica(Replica):
    def batch(self, number: int, total: int) -> contextlib.AbstractContextManager[Any]:
        assert isinstance(self.module, nn.parallel.DistributedDataParallel)
        plain = super().batch(number, total)
        return plain if self.reduces else self.module.no_sync()


class TorchCluster(Cluster):
    """torch.distributed: Gloo for the host's messages and CPU tensors, NCCL for GPU tensors."""

    def __init__(self, backend: str, launch: Launch, timeout: float) -> None:
        super().__init__()
        self.backend, self.rank, self.size = backend, launch.rank, launch.size
        self.timeout = timedelta(seconds=timeout)
        self.device_group: Any = None
        if not dist.is_initialized():  # It is in a program's second call of imtrain.train().
            set_meeting_point(launch)
            store = meet(launch, timeout)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=self.timeout)
        elif "gloo" not in dist.get_backend_config():
            raise UserError("the program's own process group has no Gloo. Leave it to imtrain to make the group.")

    def settle(self, gpu: int | None, cpu_only: bool = False) -> None:
        super().settle(gpu, cpu_only)
        on_gpu = self.device.type == "cuda"
        gpus = self.gather(str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else None)
        if None not in gpus and len(set(gpus)) == self.size:
            self.device_group = dist.new_group(backend="nccl", timeout=self.timeout)
        elif on_gpu and self.is_main:
            log.warning("NCCL needs a GPU for each rank, so gradients travel by Gloo, which is slow.")

    def sum_(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.device_group if tensor.is_cuda else None)
        return tensor

    def start_sum_(self, tensor: Tensor) -> Pending:
        work = dist.all_reduce(tensor, async_op=True)
        _LAST_WORK[:] = [work]
        return Pending(work.is_completed, work.wait)

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast_(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0)

    def replicate(self, module: nn.Module, fp16: bool, has_unused: bool) -> Replica:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        ddp = nn.parallel.DistributedDataParallel(
            module, process_group=self.device_group, find_unused_parameters=has_unused
        )
        ddp.broadcast_buffers = False  # Each rank keeps its own batch-norm statistics until the epoch ends.
        if fp16:
            ddp.register_comm_hook(self.device_group, fp16_compress_hook)
        return _DdpReplica(ddp, self)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
