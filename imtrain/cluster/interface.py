"""One small interface to the cluster. `Cluster` itself is the single process; the back ends override it."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.cluster.launchers import is_under_torchrun
from imtrain.cluster.sending import receive_value, send_value
from imtrain.cluster.waiting import Stopwatch
from imtrain.system import linux
from imtrain.system.devices import CPU, UnusableGpuError, choose_device
from imtrain.system.errors import UserError
from imtrain.system.hardware import core_share, is_forked_child


class Node(NamedTuple):
    """This rank's machine, and its share of it."""

    name: str = ""
    ranks: int = 1
    cores: int = 1
    device: torch.device = CPU


class Replica:
    """A module whose gradients end up averaged over the ranks."""

    def __init__(self, module: nn.Module, cluster: "Cluster | None" = None) -> None:
        self.module, self.cluster = module, cluster or Cluster()
        self.reduces = True

    def batch(self, number: int, total: int) -> contextlib.AbstractContextManager[Any]:
        """Wraps forward and backward of each of an update's batches. The one reduction is done after the last."""
        self.reduces = number == total - 1
        return contextlib.nullcontext()

    def wait_for_gradients(self) -> None:
        """Unless the backward pass does so by itself."""

    def backward(self, loss: Tensor) -> None:
        if self.cluster.size == 1 or not self.reduces:
            return loss.backward()
        stopwatch, device = self.cluster.waiting, loss.device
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


class Cluster:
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


def reduce_tensor(tensor: Tensor, cluster: Cluster, mean: bool = False) -> Tensor:
    """The sum or the mean over all ranks, as a new tensor."""
    total = cluster.sum_(tensor.detach().clone(memory_format=torch.contiguous_format))
    return total / cluster.size if mean else total


def concat_all_gather(tensor: Tensor, cluster: Cluster) -> Tensor:
    """All ranks' tensors joined along the first dimension, in which they may differ."""
    return torch.cat(cluster.gather(tensor.detach().cpu())).to(tensor.device)
