"""Communication between ranks. `ProcessGroup` implements it for one process, and back ends extend it.

A variable that holds a process group is called `comm` throughout imtrain.
"""

import contextlib
import io
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.distributed.launch import is_under_torchrun
from imtrain.system import linux
from imtrain.system.devices import CPU, UnusableGpuError, choose_device
from imtrain.system.errors import UserError
from imtrain.system.hardware import cores_per_rank, is_forked_child

CHUNK_BYTES = 2**28  # MPI and Gloo count bytes in 32 bits.
LARGE_TENSOR_BYTES = 2**16


class Node(NamedTuple):
    """This rank's machine: its host name, how many ranks run on it, and this rank's cores and device."""

    name: str = ""
    ranks: int = 1
    cores: int = 1
    device: torch.device = CPU


class Work(NamedTuple):
    """An asynchronous all-reduce."""

    tensor: Tensor
    is_done: Callable[[], bool] = lambda: True
    wait: Callable[[], object] = lambda: None

    def flags(self) -> list[bool]:
        """Wait for the result of `ProcessGroup.any_async`."""
        self.wait()
        return self.tensor.bool().tolist()


class Stopwatch:
    """Adds up time intervals. On a GPU it uses CUDA events, which it reads only once they have completed."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.started: Any = None
        self.pending_events: deque[tuple[Any, Any]] = deque()

    def _now(self, device: torch.device) -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
        return event

    def start(self, device: torch.device) -> None:
        self.started = self._now(device)

    def stop(self, device: torch.device) -> None:
        started, self.started = self.started, None
        if started is None:
            return
        if device.type != "cuda":
            self.seconds += self._now(device) - started
            return
        self.pending_events.append((started, self._now(device)))
        while self.pending_events and self.pending_events[0][1].query():
            start, end = self.pending_events.popleft()
            self.seconds += start.elapsed_time(end) / 1000

    @contextlib.contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        self.start(device)
        yield
        self.stop(device)


class DistributedModel:
    """A module whose gradients are averaged over the ranks, as by DistributedDataParallel. Back ends subclass it."""

    def __init__(self, module: nn.Module, comm: "ProcessGroup") -> None:
        self.module, self.comm = module, comm
        self.is_syncing = True

    def __call__(self, images: Tensor) -> Any:
        return self.module(images)

    def train(self) -> None:
        self.module.train()

    def _backend_context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def sync_gradients(self, enabled: bool = True) -> Iterator[None]:
        """Wrap one forward and backward pass. Unless it is `enabled`, gradients only accumulate on this rank."""
        self.is_syncing = enabled
        with self._backend_context():
            yield
        self.comm.waiting.stop(self.comm.device)

    def measure_wait_after(self, last_parameter: Tensor) -> None:
        """Once this parameter has its gradient, the rest of the backward pass is spent waiting for other ranks."""

        def start_stopwatch(_: Tensor) -> None:
            if self.is_syncing:
                self.comm.waiting.start(self.comm.device)

        last_parameter.register_post_accumulate_grad_hook(start_stopwatch)


class ProcessGroup:
    backend, rank, size = "single", 0, 1

    def __init__(self, node: Node | None = None) -> None:
        self.node = node or Node()
        self.waiting = Stopwatch()
        """How long this rank has waited for the others inside training steps."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return self.node.device

    # A back end overrides these six methods.

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place."""
        return tensor

    def all_reduce_async(self, tensor: Tensor) -> Work:
        """Start to sum a CPU tensor over all ranks, in place."""
        return Work(tensor)

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Overwrite a CPU tensor with rank 0's."""

    def wrap_model(self, module: nn.Module, fp16_allreduce: bool, has_unused_parameters: bool) -> DistributedModel:
        return DistributedModel(module, self)

    def close(self) -> None:
        """Shut the back end down."""

    def any_async(self, *flags: bool) -> Work:
        """Start to find out, for each flag, whether it is true on any rank. This runs on the CPU."""
        return self.all_reduce_async(torch.tensor(flags, dtype=torch.int32))

    def barrier(self) -> None:
        self.any_async(True).wait()

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's value, on every rank."""
        if not self.is_main:
            return _receive_value(self)
        if self.size > 1:
            _send_value(value, self)
        return value

    def on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank gets its result, or raises its UserError."""
        result: Any = None
        if self.is_main:
            try:
                result = function()
            except UserError as error:
                result = error
        result = self.broadcast(result)
        if isinstance(result, UserError):
            raise result
        return result

    def assign_devices(self, gpu: int | None, cpu_only: bool = False) -> None:
        """Divide each node's cores and GPUs between its ranks."""
        name = socket.gethostname()
        everyone = self.gather((name, linux.usable_cores()))
        local_ranks = [rank for rank, (host, _) in enumerate(everyone) if host == name]
        if gpu is None and self.size > 1 and torch.cuda.is_available():
            gpu = local_ranks.index(self.rank) % torch.cuda.device_count()
        cores = cores_per_rank([everyone[rank][1] for rank in local_ranks])
        try:
            self.node = Node(name, len(local_ranks), cores, CPU if cpu_only else choose_device(gpu))
        except UnusableGpuError as error:
            how = "add --dist_mode cpu"
            if self.size > 1:
                how = "set CUDA_VISIBLE_DEVICES='', or run one process with --dist_mode cpu"
            raise UserError(f"{error} To use the CPU, {how}.") from error
        threads = os.environ.get("OMP_NUM_THREADS")
        # torchrun sets OMP_NUM_THREADS=1 if the user has not set it.
        is_torchrun_default = threads == "1" and is_under_torchrun() and len(local_ranks) > 1
        if (threads is None or is_torchrun_default) and not is_forked_child():
            torch.set_num_threads(cores)


def _broadcast_bytes(tensor: Tensor, comm: ProcessGroup) -> Tensor:
    for chunk in tensor.view(-1).view(torch.uint8).split(CHUNK_BYTES):
        comm.broadcast_tensor(chunk)
    return tensor


def _send_value(value: Any, comm: ProcessGroup) -> None:
    """Large tensors are sent apart from the pickle, so that a checkpoint of any size can be broadcast."""
    large: dict[int, Tensor] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) is not Tensor or item.layout != torch.strided or item.nbytes < LARGE_TENSOR_BYTES:
                return None
            large[id(item)] = item
            return id(item), tuple(item.shape), item.dtype

    Pickler(pickled := io.BytesIO()).dump(value)
    comm.broadcast_tensor(torch.tensor([pickled.tell()]))
    _broadcast_bytes(torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8), comm)
    for tensor in large.values():
        _broadcast_bytes(tensor.detach().cpu().contiguous(), comm)


def _receive_value(comm: ProcessGroup) -> Any:
    large: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            key, shape, dtype = reference
            if key not in large:
                large[key] = _broadcast_bytes(torch.empty(shape, dtype=dtype), comm)
            return large[key]

    comm.broadcast_tensor(size := torch.zeros(1, dtype=torch.int64))
    pickled = _broadcast_bytes(torch.empty(int(size), dtype=torch.uint8), comm)
    return Unpickler(io.BytesIO(pickled.numpy().data)).load()


def reduce_tensor(tensor: Tensor, comm: ProcessGroup, mean: bool = False) -> Tensor:
    """Return the sum or the mean over all ranks, as a new tensor."""
    total = comm.all_reduce(tensor.detach().clone(memory_format=torch.contiguous_format))
    return total / comm.size if mean else total


def concat_all_gather(tensor: Tensor, comm: ProcessGroup) -> Tensor:
    """Concatenate all ranks' tensors along the first dimension, whose size may differ between ranks."""
    return torch.cat(comm.gather(tensor.detach().cpu())).to(tensor.device)
