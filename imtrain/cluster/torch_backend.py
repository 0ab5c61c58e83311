"""The cluster interface on torch.distributed."""

import contextlib
import logging
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from imtrain.cluster.interface import Cluster, Replica
from imtrain.cluster.launchers import Launch, set_meeting_point
from imtrain.system.errors import UserError, first_line

log = logging.getLogger("imtrain")
T = TypeVar("T")


class _DdpReplica(Replica):
    @contextlib.contextmanager
    def batch(self, number: int, total: int) -> Iterator[None]:
        assert isinstance(self.module, nn.parallel.DistributedDataParallel)
        with contextlib.nullcontext() if number == total - 1 else self.module.no_sync():
            yield


class TorchCluster(Cluster):
    """torch.distributed: Gloo for the host's messages and CPU tensors, NCCL for GPU tensors."""

    def __init__(self, backend: str, launch: Launch, timeout: float) -> None:
        super().__init__()
        self.backend, self.rank, self.size = backend, launch.rank, launch.size
        self.timeout = timedelta(seconds=timeout)
        self.device_group: Any = None
        if not dist.is_initialized():  # It is in a program's second call of imtrain.train().
            self._meet(launch)
        elif "gloo" not in dist.get_backend_config():
            raise UserError("the program's own process group has no Gloo. Leave it to imtrain to make the group.")

    def _meet(self, launch: Launch) -> None:
        set_meeting_point(launch)
        try:
            dist.init_process_group("gloo", rank=self.rank, world_size=self.size, timeout=self.timeout)
        except dist.DistError as error:
            place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            remedy = "Check MASTER_ADDR and MASTER_PORT, and that every rank has started."
            raise UserError(f"the ranks did not meet at {place}: {first_line(error)} {remedy}") from error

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

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        values = [value]
        dist.broadcast_object_list(values)
        return values[0]

    def replicate(self, module: nn.Module, fp16: bool, has_unused: bool) -> Replica:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        ddp = nn.parallel.DistributedDataParallel(
            module, process_group=self.device_group, find_unused_parameters=has_unused
        )
        ddp.broadcast_buffers = False  # Each rank keeps its own batch-norm statistics until the epoch ends.
        if fp16:
            ddp.register_comm_hook(self.device_group, fp16_compress_hook)
        return _DdpReplica(ddp)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
