"""The interface for communication between ranks. `ProcessGroup` is one process, and each back end subclasses it."""

import contextlib
import io
import os
import pickle
import socket
import statistics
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
from imtrain.system.hardware import core_share, is_forked_child

# Send any value from rank 0 to all, whatever its size. Large tensors go as they are, and are never pickled.


CHUNK_BYTES = 2**28  # MPI and Gloo count bytes in 32 bits.
LARGE_BYTES = 2**16
Send = Callable[[Tensor], object]
"""Fills a CPU tensor with rank 0's."""


def _send_bytes(tensor: Tensor, send: Send) -> Tensor:
    for chunk in tensor.view(-1).view(torch.uint8).split(CHUNK_BYTES):
        send(chunk)
    return tensor


def send_value(value: Any, send: Send) -> None:
    large: dict[int, Tensor] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) is not Tensor or item.layout != torch.strided or item.nbytes < LARGE_BYTES:
                return None
            large[id(item)] = item
            return id(item), tuple(item.shape), item.dtype

    Pickler(text := io.BytesIO()).dump(value)
    send(torch.tensor([text.tell()]))
    _send_bytes(torch.frombuffer(text.getbuffer(), dtype=torch.uint8), send)
    for tensor in large.values():
        _send_bytes(tensor.detach().cpu().contiguous(), send)


def receive_value(send: Send) -> Any:
    large: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, about: Any) -> Tensor:
            key, shape, dtype = about
            if key not in large:
                large[key] = _send_bytes(torch.empty(shape, dtype=dtype), send)
            return large[key]

    send(size := torch.zeros(1, dtype=torch.int64))
    text = _send_bytes(torch.empty(int(size), dtype=torch.uint8), send)
    return Unpickler(io.BytesIO(text.numpy().data)).load()


# Time how long a rank waits for the others.


MUCH_SLOWER, MIN_SECONDS_LOST = 1.3, 1.0


class Stopwatch:
    """On a GPU, it times the device by events, which are read only once they have passed."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.started: Any = None
        self.on_gpu: deque[tuple[Any, Any]] = deque()

    def _now(self, device: torch.device) -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
        return event

    def start(self, device: torch.device) -> None:
        self.started = self._now(device)

    def stop(self, device: torch.device) -> None:
        if device.type != "cuda":
            self.seconds += self._now(device) - self.started
            return
        self.on_gpu.append((self.started, self._now(device)))
        while self.on_gpu and self.on_gpu[0][1].query():
            start, end = self.on_gpu.popleft()
            self.seconds += start.elapsed_time(end) / 1000

    @contextlib.contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        self.start(device)
        yield
        self.stop(device)


class Pace(NamedTuple):
    """How one rank has spent an epoch, or what was left of it after a resume."""

    host: str
    seconds: float
    waited_for_others: float
    waited_for_data: float

    @property
    def busy(self) -> float:
        return self.seconds - self.waited_for_others


def waiting_share(paces: list[Pace]) -> float:
    """Of all ranks' time. It includes the time that gradients take to travel."""
    return sum(pace.waited_for_others for pace in paces) / sum(pace.seconds for pace in paces)


def slow_rank(paces: list[Pace]) -> str | None:
    """A sentence on the slowest rank, if it holds the others up."""
    rank, slowest = max(enumerate(paces), key=lambda each: each[1].busy)
    usual = statistics.median([pace.busy for pace in paces if pace is not slowest] or [slowest.busy])
    if slowest.busy < MUCH_SLOWER * usual or slowest.busy - usual < MIN_SECONDS_LOST:
        return None
    return (
        f"Rank {rank} on {slowest.host} holds the others up: it was busy for {slowest.busy:.1f} s, of which it waited "
        f"{slowest.waited_for_data:.1f} s for data, and the others for {usual:.1f} s."
    )


# One small interface to the cluster. `Cluster` itself is the single process; the back ends override it.


class Node(NamedTuple):
    """This rank's machine, and its share of it."""

    name: str = ""
    ranks: int = 1
    cores: int = 1
    device: torch.device = CPU


class Replica:
    """A module whose gradients end up averaged over the ranks."""

    def __init__(self, module: nn.Module, comm: "ProcessGroup | None" = None) -> None:
        self.module, self.comm = module, comm or ProcessGroup()
        self.reduces = True

    def batch(self, number: int, total: int) -> contextlib.AbstractContextManager[Any]:
        """Wraps forward and backward of each of an update's batches. The one reduction is done after the last."""
        self.reduces = number == total - 1
        return contextlib.nullcontext()

    def wait_for_gradients(self) -> None:
        """Unless the backward pass does so by itself."""

    def backward(self, loss: Tensor) -> None:
        if self.comm.size == 1 or not self.reduces:
            return loss.backward()
        stopwatch, device = self.comm.waiting, loss.device
        # The first callback to be queued runs as this rank's own work ends, and before DDP's, which waits.
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: stopwatch.start(device)))
        loss.backward()
        self.wait_for_gradients()
        stopwatch.stop(device)


class Pending(NamedTuple):
    """A sum that is under way."""

    is_done: Callable[[], bool] = lambda: True
    wait: Callable[[], object] = lambda: None


class Ballot(NamedTuple):
    counts: Tensor
    pending: Pending

    def is_back(self) -> bool:
        return self.pending.is_done()

    def read(self) -> list[bool]:
        """For each flag, whether any rank has raised it."""
        self.pending.wait()
        return self.counts.bool().tolist()


class ProcessGroup:
    backend, rank, size = "single", 0, 1

    def __init__(self, node: Node | None = None) -> None:
        self.node = node or Node()
        self.waiting = Stopwatch()
        """Runs while this rank waits for the others inside an update."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return self.node.device

    def sum_(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        return tensor

    def start_sum_(self, tensor: Tensor) -> Pending:
        """The same for a tensor on the host, without waiting for it."""
        return Pending()

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast_(self, tensor: Tensor) -> None:
        """Fill a tensor on the host with rank 0's."""

    def replicate(self, module: nn.Module, fp16: bool, has_unused: bool) -> Replica:
        return Replica(module, self)

    def close(self) -> None:
        """Leave the cluster in good order."""

    def cast(self, *flags: bool) -> Ballot:
        """A vote runs on the host, so it does not stall a GPU."""
        counts = torch.tensor(flags, dtype=torch.int32)
        return Ballot(counts, self.start_sum_(counts))

    def barrier(self) -> None:
        self.cast(True).read()

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value, on every rank."""
        if not self.is_main:
            return receive_value(self.broadcast_)
        if self.size > 1:
            send_value(value, self.broadcast_)
        return value

    def on_main[T](self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. All ranks get its result, or its refusal."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except UserError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def settle(self, gpu: int | None, cpu_only: bool = False) -> None:
        """Share out the node's cores and GPUs between its ranks."""
        name = socket.gethostname()
        everyone = self.gather((name, linux.usable_cores()))
        neighbours = [rank for rank, (host, _) in enumerate(everyone) if host == name]
        if gpu is None and self.size > 1 and torch.cuda.is_available():
            gpu = neighbours.index(self.rank) % torch.cuda.device_count()
        cores = core_share([everyone[rank][1] for rank in neighbours])
        try:
            self.node = Node(name, len(neighbours), cores, CPU if cpu_only else choose_device(gpu))
        except UnusableGpuError as error:
            how = "add --dist_mode cpu" if self.size == 1 else "set CUDA_VISIBLE_DEVICES='' (alone: --dist_mode cpu)"
            raise UserError(f"{error} To use the CPU, {how}.") from error
        threads = os.environ.get("OMP_NUM_THREADS")
        # torchrun sets OMP_NUM_THREADS=1 where the user has set nothing.
        is_torchruns_choice = threads == "1" and is_under_torchrun() and len(neighbours) > 1
        if (threads is None or is_torchruns_choice) and not is_forked_child():
            torch.set_num_threads(cores)


def reduce_tensor(tensor: Tensor, comm: ProcessGroup, mean: bool = False) -> Tensor:
    """The sum or the mean over all ranks, as a new tensor."""
    total = comm.sum_(tensor.detach().clone(memory_format=torch.contiguous_format))
    return total / comm.size if mean else total


def concat_all_gather(tensor: Tensor, comm: ProcessGroup) -> Tensor:
    """All ranks' tensors joined along the first dimension, in which they may differ."""
    return torch.cat(comm.gather(tensor.detach().cpu())).to(tensor.device)
