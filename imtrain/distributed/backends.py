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
from imtrain.distributed.comm import DistributedModel, ProcessGroup, Work
from imtrain.distributed.launch import Launch, choose_backend, detect_launch, rendezvous, set_master_address
from imtrain.system.devices import on_device
from imtrain.system.errors import DataError, Stopped, UserError

log = logging.getLogger("imtrain")

# Gloo has no exception class for a timeout. The first wait that expires gives the first text, and others the second.
GLOO_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (send|recv)|Application timeout caused pair closure")
# If Gloo's thread holds the last reference to a work object while Python shuts down, the process aborts.
_LAST_WORK: list[Any] = []


class _DdpModel(DistributedModel):
    module: nn.parallel.DistributedDataParallel

    def _backend_context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.is_syncing else self.module.no_sync()


class TorchProcessGroup(ProcessGroup):
    """torch.distributed, with Gloo for CPU tensors and Python objects, and NCCL for GPU tensors."""

    def __init__(self, backend: str, launch: Launch, timeout: float) -> None:
        super().__init__()
        self.backend, self.rank, self.size = backend, launch.rank, launch.size
        self.timeout = timedelta(seconds=timeout)
        self.nccl_group: Any = None
        if not dist.is_initialized():  # It already is when a program calls imtrain.train() a second time.
            set_master_address(launch)
            store = rendezvous(launch, timeout)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=self.timeout)
        elif "gloo" not in dist.get_backend_config():
            raise UserError("your program's process group has no Gloo back end. Let imtrain create the group.")

    def assign_devices(self, gpu: int | None, cpu_only: bool = False) -> None:
        super().assign_devices(gpu, cpu_only)
        on_gpu = self.device.type == "cuda"
        gpus = self.gather(str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else None)
        if None not in gpus and len(set(gpus)) == self.size:
            self.nccl_group = dist.new_group(backend="nccl", timeout=self.timeout)
        elif on_gpu and self.is_main:
            log.warning("NCCL needs a separate GPU for each rank, so gradients are reduced with Gloo, which is slow.")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.nccl_group if tensor.is_cuda else None)
        return tensor

    def all_reduce_async(self, tensor: Tensor) -> Work:
        work = dist.all_reduce(tensor, async_op=True)
        _LAST_WORK[:] = [work]
        return Work(tensor, work.is_completed, work.wait)

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast_tensor(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0)

    def wrap_model(self, module: nn.Module, fp16_allreduce: bool, has_unused_parameters: bool) -> DistributedModel:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        ddp = nn.parallel.DistributedDataParallel(
            module, process_group=self.nccl_group, find_unused_parameters=has_unused_parameters
        )
        ddp.broadcast_buffers = False  # Each rank keeps its own batch-norm statistics until the epoch ends.
        if fp16_allreduce:
            ddp.register_comm_hook(self.nccl_group, fp16_compress_hook)
        return _DdpModel(ddp, self)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()


def _create_process_group(args: Options) -> ProcessGroup:
    launch = detect_launch(args.world_size, args.rank)
    backend = choose_backend(args.dist_mode, launch)
    if args.gpu is not None and launch.size > 1 and launch.launcher != "--world-size":
        raise UserError(f"--gpu is for one process. Under {launch.launcher}, choose GPUs with CUDA_VISIBLE_DEVICES.")
    comm = ProcessGroup()
    if backend == "horovod":
        from imtrain.distributed.horovod import HorovodProcessGroup

        comm = HorovodProcessGroup(launch, args.dist_timeout, args.sync_bn)
    elif backend != "single":
        comm = TorchProcessGroup(backend, launch, args.dist_timeout)
    comm.assign_devices(args.gpu, cpu_only=args.dist_mode == "cpu")
    if args.dist_mode == "single" and comm.device.type != "cuda":
        raise UserError("--dist_mode single trains on one GPU, but torch sees none. Use --dist_mode cpu.")
    return comm


@contextlib.contextmanager
def init_distributed(args: Options, owns_process: bool) -> Iterator[ProcessGroup]:
    """Yield the group of all the launcher's processes.

    Inside a user's program, the group stays open until the program exits, because MPI can be started only once.
    """
    world = _create_process_group(args)

    def shut_down() -> None:
        world.barrier()  # Launchers kill all ranks once one exits, so none may exit before the files are written.
        if owns_process:
            world.close()
        elif world.backend != "single":
            atexit.register(world.close)

    try:
        with on_device(world.device):
            yield world
    except (Stopped, DataError):
        shut_down()
        raise
    except RuntimeError as error:
        if world.size > 1 and GLOO_TIMED_OUT.search(str(error)):
            raise UserError(
                f"another rank has not answered rank {world.rank} for {args.dist_timeout:g} s. "
                "Check that rank's output. If it just needs more time, raise --dist_timeout."
            ) from error
        raise
    shut_down()  # Other errors skip this, because the other ranks may never reach the barrier.
