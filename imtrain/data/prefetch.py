"""Load batches of uint8 images ahead of the training step, and copy them to the device."""

import contextlib
import logging
import mmap
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from imtrain.data.dataset import LEFT_OUT, ImageDataset
from imtrain.data.sampler import BatchIndices
from imtrain.data.workers import WorkerPool
from imtrain.system.sizes import Size, ceil_div

log = logging.getLogger("imtrain")


# Hand a slot of the loader's ring to the device, and time how long the device waits for it.


BATCHES_AHEAD_OF_GPU = 2


class CpuTransfer:
    """The model reads the ring itself."""

    def __init__(self) -> None:
        self.waited_seconds = self.waiting_since = 0.0

    def begin_waiting(self) -> None:
        self.waiting_since = time.perf_counter()

    def deliver(self, slot: int, *arrays: np.ndarray) -> list[Tensor]:
        self.waited_seconds += time.perf_counter() - self.waiting_since
        return [torch.from_numpy(array) for array in arrays]

    def release(self, slot: int) -> None:
        """Nothing reads a slot once the next batch is asked for."""

    def close(self) -> None:
        """Nothing is held."""


class GpuTransfer:
    """Copies from the page-locked ring on a stream of its own, while the GPU works on the steps before.

    Every stream is named with its device, as the calling thread's current GPU may be another one.
    """

    def __init__(self, memory: np.ndarray, slots: int, device: torch.device) -> None:
        self.address, self.device = memory.ctypes.data, device
        self.is_pinned = self._pin(memory.nbytes)
        self.stream = torch.cuda.Stream(device)
        self.copied = [torch.cuda.Event(blocking=True) for _ in range(slots)]
        # Two for each batch: where the GPU could have begun on it, and where it had arrived.
        self.marks: deque[torch.cuda.Event] = deque()
        self.waited_seconds = 0.0

    def _pin(self, size: int) -> bool:
        try:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.address, size, 0))
        except RuntimeError as error:
            log.warning("The loader's memory cannot be pinned (%s), so copies to the GPU are slower.", error)
            with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel.
                torch.ones(1, device=self.device)
            return False
        return True

    def _mark(self) -> None:
        self.marks.append(torch.cuda.Event(enable_timing=True, blocking=True))
        self.marks[-1].record(torch.cuda.current_stream(self.device))

    def begin_waiting(self) -> None:
        # The host stays only a little ahead, or batches would pile up on the GPU and a stop would come late.
        if len(self.marks) >= 2 * BATCHES_AHEAD_OF_GPU:
            idle, busy = self.marks.popleft(), self.marks.popleft()
            busy.synchronize()
            self.waited_seconds += idle.elapsed_time(busy) / 1000
        self._mark()

    def deliver(self, slot: int, *arrays: np.ndarray) -> list[Tensor]:
        main = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self.stream):
            tensors = [torch.from_numpy(array).to(self.device, non_blocking=True) for array in arrays]
            self.copied[slot].record(self.stream)
        main.wait_stream(self.stream)
        for tensor in tensors:
            tensor.record_stream(main)
        self._mark()
        return tensors

    def release(self, slot: int) -> None:
        self.copied[slot].synchronize()

    def close(self) -> None:
        self.stream.synchronize()
        if self.is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self.address)


# Batches of uint8 images on the device, made ahead of the step.
#
# All workers share the rows of each batch, and write them straight into a small ring of buffers that the GPU copies
# from.
# The ring is anonymous shared memory, so the size of /dev/shm does not matter.


# A step on the CPU uses the workers' cores, so nothing is gained there if they run far ahead.
SLOTS_FOR_GPU, SLOTS_FOR_CPU = 4, 2
MIN_PIXELS_PER_TASK = 2**17  # Less work than this is not worth a message.
CACHE_LINE = 64
# Beside its pixels, each slot of the ring has a table of int64 with a row for each image.
INDEX, POSITION, USED, BOX, LABELS = 0, 1, 2, slice(3, 7), 7


class Batch(NamedTuple):
    """Valid until the next batch is asked for."""

    pixels: Tensor
    """uint8, (images, height, width, 4)."""
    labels: Tensor
    """As the split has them: a class for each image, or a row of classes that is filled up with -1."""
    boxes: Tensor
    """To erase: top, left, height, width."""
    indices: np.ndarray
    failures: dict[int, str]
    """Why each unreadable file was unreadable, by its index."""


class _Task(NamedTuple):
    """Some rows of a slot, for a worker to fill."""

    split: str
    epoch: int
    size: Size
    slot: int
    rows: range


class _Order(NamedTuple):
    """A whole batch that is under way."""

    task: _Task
    tickets: list[int]


class Prefetcher:
    def __init__(self, views: dict[str, ImageDataset], batch_size: int, workers: int, device: torch.device) -> None:
        self.views, self.batch_size = views, batch_size
        self.slots = SLOTS_FOR_GPU if device.type == "cuda" else SLOTS_FOR_CPU
        max_pixels = max(each.max_size.pixels for each in views.values())
        slot_bytes = ceil_div(batch_size * max_pixels * 4, CACHE_LINE) * CACHE_LINE
        columns = LABELS + max(each.split.labels[0].size for each in views.values())
        pixel_bytes, table_bytes = self.slots * slot_bytes, self.slots * batch_size * columns * 8
        memory = np.frombuffer(mmap.mmap(-1, pixel_bytes + table_bytes), np.uint8)
        self.pixels = memory[:pixel_bytes].reshape(self.slots, slot_bytes)
        self.tables = memory[pixel_bytes:].view(np.int64).reshape(self.slots, batch_size, columns)
        self.pool = WorkerPool(self._fill, workers)
        self.transfer = GpuTransfer(memory, self.slots, device) if device.type == "cuda" else CpuTransfer()

    @property
    def waited_seconds(self) -> float:
        """How long the device has stood idle for lack of a batch."""
        return self.transfer.waited_seconds

    def _images(self, task: _Task) -> np.ndarray:
        """The slot's images, up to the task's last row."""
        count, size = task.rows.stop, task.size
        return self.pixels[task.slot, : count * size.pixels * 4].reshape(count, *size, 4)

    def _label_columns(self, task: _Task) -> int | slice:
        labels = self.views[task.split].split.labels
        return LABELS if labels.ndim == 1 else slice(LABELS, LABELS + labels.shape[1])

    def _fill(self, task: _Task) -> dict[int, str]:
        views, images = self.views[task.split], self._images(task)
        table = self.tables[task.slot, task.rows.start : task.rows.stop]
        out = images[task.rows.start :]
        table[:, USED], table[:, BOX], failures = views.make(table[:, INDEX], task.epoch, table[:, POSITION], out)
        table[:, self._label_columns(task)] = views.split.labels[table[:, USED]]
        return failures

    def _submit(self, request: BatchIndices, task: _Task) -> _Order:
        count = len(task.rows)
        self.tables[task.slot, :count, INDEX] = request.indices
        self.tables[task.slot, :count, POSITION] = request.positions
        parts = min(max(1, self.pool.size), count, ceil_div(count * task.size.pixels, MIN_PIXELS_PER_TASK))
        shares = [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
        return _Order(task, [self.pool.submit(task._replace(rows=rows)) for rows in shares])

    def _collect(self, order: _Order) -> Batch:
        self.transfer.begin_waiting()
        failures = {index: reason for ticket in order.tickets for index, reason in self.pool.result(ticket).items()}
        task = order.task
        images, table = self._images(task), self.tables[task.slot, : len(task.rows)]
        if failures:
            kept = table[:, USED] != LEFT_OUT
            images, table = images[kept], table[kept]
        pixels, on_device = self.transfer.deliver(task.slot, images, table)
        labels = on_device[:, self._label_columns(task)].contiguous()
        return Batch(pixels, labels, on_device[:, BOX], table[:, INDEX].copy(), failures)

    def batches(self, split: str, requests: Iterable[BatchIndices], size: Size, epoch: int = 0) -> Iterator[Batch]:
        self.pool.drain()  # An earlier pass may have been left half way.
        under_way: deque[_Order] = deque()
        for number, request in enumerate(requests):
            slot = number % self.slots
            self.transfer.release(slot)
            under_way.append(self._submit(request, _Task(split, epoch, size, slot, range(len(request.indices)))))
            if len(under_way) == self.slots:
                yield self._collect(under_way.popleft())
        while under_way:
            yield self._collect(under_way.popleft())

    def close(self) -> None:
        self.pool.close()
        self.transfer.close()
