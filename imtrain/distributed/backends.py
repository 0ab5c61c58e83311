"""The torch.distributed back end, and setting up and shutting down whichever back end a run uses."""

import atexit
import contextlib
import logging
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from imtrain.config.options import Options
from imtrain.distributed.comm import Pending, ProcessGroup, Replica
from imtrain.distributed.launch import Launch, choose_backend, detect_launch, rendezvous, set_master_address
from imtrain.system.devices import on_device
from imtrain.system.errors import DataError, Stopped, UserError

log = logging.getLogger("imtrain")


# The cluster interface on torch.distributed.


# Otherwise Gloo's thread may be the last to hold it, and abort the process if it lets go while Python shuts down.
_LAST_WORK: list[Any] = []


class _DdpReplica(Replica):
    def batch(self, number: int, total: int) -> contextlib.AbstractContextManager[Any]:
        assert isinstance(self.module, nn.parallel.DistributedDataParallel)
        plain = super().batch(number, total)
        return plain if self.reduces else self.module.no_sync()


class TorchProcessGroup(ProcessGroup):
    """torch.distributed: Gloo for the host's messages and CPU tensors, NCCL for GPU tensors."""

    def __init__(self, backend: str, launch: Launch, timeout: float) -> None:
        super().__init__()
        self.backend, self.rank, self.size = backend, launch.rank, launch.size
        self.timeout = timedelta(seconds=timeout)
        self.device_group: Any = None
        if not dist.is_initialized():  # It is in a program's second call of imtrain.train().
            set_master_address(launch)
            store = rendezvous(launch, timeout)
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


# Meet the other ranks, by the back end that the launcher and `--dist_mode` call for, and part from them.


# Gloo has no class for this error. The first wait to run out gets the first text, and any other the second.
GLOO_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (send|recv)|Application timeout caused pair closure")


def _connect(opt: Options) -> ProcessGroup:
    launch = detect_launch(opt.world_size, opt.rank)
    backend = choose_backend(opt.dist_mode, launch)
    if opt.gpu is not None and launch.size > 1 and launch.launcher != "--world-size":
        raise UserError(f"--gpu is for one process. Under {launch.launcher}, choose GPUs with CUDA_VISIBLE_DEVICES.")
    comm = ProcessGroup()
    if backend == "horovod":
        from imtrain.distributed.horovod import HorovodProcessGroup

        comm = HorovodProcessGroup(launch, opt.dist_timeout, opt.sync_bn)
    elif backend != "single":
        comm = TorchProcessGroup(backend, launch, opt.dist_timeout)
    comm.settle(opt.gpu, cpu_only=opt.dist_mode == "cpu")
    if opt.dist_mode == "single" and comm.device.type != "cuda":
        raise UserError("--dist_mode single trains on one GPU, and torch sees none. Use --dist_mode cpu.")
    return comm


@contextlib.contextmanager
def init_distributed(opt: Options, owns_process: bool) -> Iterator[ProcessGroup]:
    """All the launcher's processes. In a user's program they stay connected until it ends, as MPI starts only once."""
    world = _connect(opt)

    def part() -> None:
        world.barrier()  # A launcher kills all ranks once one has left, so none leaves before the files are synced.
        if owns_process:
            world.close()
        elif world.backend != "single":
            atexit.register(world.close)

    try:
        with on_device(world.device):
            yield world
    except (Stopped, DataError):
        part()
        raise
    except RuntimeError as error:
        if world.size > 1 and GLOO_TIMED_OUT.search(str(error)):
            raise UserError(
                f"another rank has not answered rank {world.rank} for {opt.dist_timeout:g} s. "
                "Its output may say why. If it only needs longer, raise --dist_timeout."
            ) from error
        raise
    part()  # Not after any other error, which the other ranks may not have had.
