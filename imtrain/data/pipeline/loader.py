"""Batches of uint8 images on the device, made ahead of the step.

All workers share the rows of each batch, and write them straight into a small ring of buffers that the GPU copies from.
The ring is anonymous shared memory, so the size of /dev/shm does not matter.
"""

import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from imtrain.data.pipeline.handover import CpuHandover, GpuHandover
from imtrain.data.pipeline.sampler import Request
from imtrain.data.pipeline.views import LEFT_OUT, Views
from imtrain.data.pipeline.workers import WorkerPool
from imtrain.system.arithmetic import divide_up
from imtrain.system.sizes import Size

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


class Loader:
    def __init__(self, views: dict[str, Views], batch_size: int, workers: int, device: torch.device) -> None:
        self.views, self.batch_size = views, batch_size
        self.slots = SLOTS_FOR_GPU if device.type == "cuda" else SLOTS_FOR_CPU
        max_pixels = max(each.max_size.pixels for each in views.values())
        slot_bytes = divide_up(batch_size * max_pixels * 4, CACHE_LINE) * CACHE_LINE
        columns = LABELS + max(each.split.labels[0].size for each in views.values())
        pixel_bytes, table_bytes = self.slots * slot_bytes, self.slots * batch_size * columns * 8
        memory = np.frombuffer(mmap.mmap(-1, pixel_bytes + table_bytes), np.uint8)
        self.pixels = memory[:pixel_bytes].reshape(self.slots, slot_bytes)
        self.tables = memory[pixel_bytes:].view(np.int64).reshape(self.slots, batch_size, columns)
        self.pool = WorkerPool(self._fill, workers)
        self.handover = GpuHandover(memory, self.slots, device) if device.type == "cuda" else CpuHandover()

    @property
    def waited_seconds(self) -> float:
        """How long the device has stood idle for lack of a batch."""
        return self.handover.waited_seconds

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

    def _submit(self, request: Request, task: _Task) -> _Order:
        count = len(task.rows)
        self.tables[task.slot, :count, INDEX] = request.indices
        self.tables[task.slot, :count, POSITION] = request.positions
        parts = min(max(1, self.pool.size), count, divide_up(count * task.size.pixels, MIN_PIXELS_PER_TASK))
        shares = [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
        return _Order(task, [self.pool.submit(task._replace(rows=rows)) for rows in shares])

    def _collect(self, order: _Order) -> Batch:
        self.handover.begin_waiting()
        failures = {index: reason for ticket in order.tickets for index, reason in self.pool.result(ticket).items()}
        task = order.task
        images, table = self._images(task), self.tables[task.slot, : len(task.rows)]
        if failures:
            kept = table[:, USED] != LEFT_OUT
            images, table = images[kept], table[kept]
        pixels, on_device = self.handover.deliver(task.slot, images, table)
        labels = on_device[:, self._label_columns(task)].contiguous()
        return Batch(pixels, labels, on_device[:, BOX], table[:, INDEX].copy(), failures)

    def batches(self, split: str, requests: Iterable[Request], size: Size, epoch: int = 0) -> Iterator[Batch]:
        self.pool.drain()  # An earlier pass may have been left half way.
        under_way: deque[_Order] = deque()
        for number, request in enumerate(requests):
            slot = number % self.slots
            self.handover.release(slot)
            under_way.append(self._submit(request, _Task(split, epoch, size, slot, range(len(request.indices)))))
            if len(under_way) == self.slots:
                yield self._collect(under_way.popleft())
        while under_way:
            yield self._collect(under_way.popleft())

    def close(self) -> None:
        self.pool.close()
        self.handover.close()
