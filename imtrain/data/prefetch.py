"""Load batches of uint8 images ahead of the training step, and copy them to the device.

The rows of each batch are divided among the workers (workers.py). They load their images (dataset.py) straight into
one slot of a small ring buffer, from which the GPU copies the finished batch. The ring buffer is anonymous shared
memory, so the size of /dev/shm does not matter.
"""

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

from imtrain.data.dataset import SKIPPED, ImageDataset
from imtrain.data.sampler import BatchIndices
from imtrain.data.workers import WorkerPool
from imtrain.system.sizes import Size, ceil_div

log = logging.getLogger("imtrain")

# On a CPU, the training step and the workers use the same cores, so loading far ahead gains nothing.
SLOTS_FOR_GPU, SLOTS_FOR_CPU = 4, 2
MAX_BATCHES_AHEAD_OF_GPU = 2
MIN_PIXELS_PER_TASK = 2**17  # A smaller task is not worth the cost of sending it to a worker.
CACHE_LINE_BYTES = 64
# Besides its pixels, each slot has an int64 table with a row for each image. These are its columns.
INDEX, POSITION, LOADED_INDEX, ERASE_BOX, LABELS = 0, 1, 2, slice(3, 7), 7


class PixelBatch(NamedTuple):
    """A batch on the device, before normalisation. It is valid only until the next batch is requested."""

    pixels: Tensor
    """uint8 RGBX images, of shape (count, height, width, 4)."""
    labels: Tensor
    """A class index for each image or, for multi-label data, a row of class indices padded with -1."""
    boxes: Tensor
    """The top, left, height and width of each image's box for random erasing."""
    indices: np.ndarray
    """The images that were loaded. In training, a random other image replaces an unreadable one."""
    failures: dict[int, str]
    """The error message of each unreadable image, by index."""


class _Task(NamedTuple):
    """The rows of a slot that a worker should fill."""

    split: str
    epoch: int
    size: Size
    slot: int
    rows: range


class _PendingBatch(NamedTuple):
    task: _Task
    """Covers all the rows of the batch."""
    task_ids: list[int]


class Prefetcher:
    """Loads batches from any of `datasets`, which share one worker pool and one ring buffer."""

    def __init__(self, datasets: dict[str, ImageDataset], batch_size: int, workers: int, device: torch.device) -> None:
        self.datasets, self.batch_size = datasets, batch_size
        self.slots = SLOTS_FOR_GPU if device.type == "cuda" else SLOTS_FOR_CPU
        max_pixels = max(dataset.max_size.pixels for dataset in datasets.values())
        slot_bytes = ceil_div(batch_size * max_pixels * 4, CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        columns = LABELS + max(dataset.split.labels[0].size for dataset in datasets.values())
        pixel_bytes, table_bytes = self.slots * slot_bytes, self.slots * batch_size * columns * 8
        memory = np.frombuffer(mmap.mmap(-1, pixel_bytes + table_bytes), np.uint8)
        self.pixels = memory[:pixel_bytes].reshape(self.slots, slot_bytes)
        self.tables = memory[pixel_bytes:].view(np.int64).reshape(self.slots, batch_size, columns)
        self.pool = WorkerPool(self._load_rows, workers)
        self.transfer = _GpuTransfer(memory, self.slots, device) if device.type == "cuda" else _CpuTransfer()

    @property
    def waited_seconds(self) -> float:
        """The total time for which the device has been idle, waiting for a batch."""
        return self.transfer.waited_seconds

    def batches(self, split: str, requests: Iterable[BatchIndices], size: Size, epoch: int = 0) -> Iterator[PixelBatch]:
        """Yield the requested batches in order, while the workers load the following ones."""
        self.pool.drain()  # An earlier iterator may have been abandoned with tasks still running.
        pending: deque[_PendingBatch] = deque()
        for number, request in enumerate(requests):
            slot = number % self.slots
            self.transfer.wait_until_free(slot)
            pending.append(self._submit(request, _Task(split, epoch, size, slot, range(len(request.indices)))))
            if len(pending) == self.slots:
                yield self._collect(*pending.popleft())
        while pending:
            yield self._collect(*pending.popleft())

    def close(self) -> None:
        self.pool.close()
        self.transfer.close()

    def _submit(self, request: BatchIndices, task: _Task) -> _PendingBatch:
        count = len(task.rows)
        self.tables[task.slot, :count, INDEX] = request.indices
        self.tables[task.slot, :count, POSITION] = request.positions
        parts = min(max(1, self.pool.size), count, ceil_div(count * task.size.pixels, MIN_PIXELS_PER_TASK))
        row_ranges = [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
        return _PendingBatch(task, [self.pool.submit(task._replace(rows=rows)) for rows in row_ranges])

    def _load_rows(self, task: _Task) -> dict[int, str]:
        """Fill the task's rows. This runs in a worker, and only the failures are sent back."""
        dataset, table = self.datasets[task.split], self.tables[task.slot, task.rows.start : task.rows.stop]
        result = dataset.load(table[:, INDEX], task.epoch, table[:, POSITION], self._images(task))
        table[:, LOADED_INDEX], table[:, ERASE_BOX] = result.indices, result.erase_boxes
        table[:, self._label_columns(task)] = dataset.split.labels[result.indices]
        return result.failures

    def _collect(self, task: _Task, task_ids: list[int]) -> PixelBatch:
        self.transfer.begin_waiting()
        failures = {index: reason for task_id in task_ids for index, reason in self.pool.result(task_id).items()}
        images, table = self._images(task), self.tables[task.slot, : len(task.rows)]
        if failures:
            is_loaded = table[:, LOADED_INDEX] != SKIPPED
            images, table = images[is_loaded], table[is_loaded]
        pixels, device_table = self.transfer.to_device(task.slot, images, table)
        labels = device_table[:, self._label_columns(task)].contiguous()
        return PixelBatch(pixels, labels, device_table[:, ERASE_BOX], table[:, LOADED_INDEX].copy(), failures)

    def _images(self, task: _Task) -> np.ndarray:
        """Return the part of the ring buffer that holds the task's images."""
        rows, image_bytes = task.rows, task.size.pixels * 4
        buffer = self.pixels[task.slot, rows.start * image_bytes : rows.stop * image_bytes]
        return buffer.reshape(len(rows), *task.size, 4)

    def _label_columns(self, task: _Task) -> int | slice:
        labels = self.datasets[task.split].split.labels
        return LABELS if labels.ndim == 1 else slice(LABELS, LABELS + labels.shape[1])


class _CpuTransfer:
    """Wraps a slot in tensors without copying it, and measures the time spent waiting for batches."""

    def __init__(self) -> None:
        self.waited_seconds = self.waiting_since = 0.0

    def begin_waiting(self) -> None:
        self.waiting_since = time.perf_counter()

    def to_device(self, slot: int, *arrays: np.ndarray) -> list[Tensor]:
        self.waited_seconds += time.perf_counter() - self.waiting_since
        return [torch.from_numpy(array) for array in arrays]

    def wait_until_free(self, slot: int) -> None:
        """A slot is free as soon as the next batch is requested."""

    def close(self) -> None:
        pass


class _GpuTransfer:
    """Copies slots from pinned memory on a separate stream, while the GPU runs earlier steps.

    Every stream is looked up by its device, because the calling thread's current device may be another GPU.
    """

    def __init__(self, memory: np.ndarray, slots: int, device: torch.device) -> None:
        self.address, self.device = memory.ctypes.data, device
        self.is_pinned = self._pin(memory.nbytes)
        self.stream = torch.cuda.Stream(device)
        self.copy_done = [torch.cuda.Event(blocking=True) for _ in range(slots)]
        # Two events for each batch: when the GPU was ready for it, and when it had arrived.
        self.timing_events: deque[torch.cuda.Event] = deque()
        self.waited_seconds = 0.0

    def begin_waiting(self) -> None:
        # If the host ran far ahead, batches would pile up on the GPU and a stop request would take effect late.
        if len(self.timing_events) >= 2 * MAX_BATCHES_AHEAD_OF_GPU:
            ready, arrived = self.timing_events.popleft(), self.timing_events.popleft()
            arrived.synchronize()
            self.waited_seconds += ready.elapsed_time(arrived) / 1000
        self._record_time()

    def to_device(self, slot: int, *arrays: np.ndarray) -> list[Tensor]:
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self.stream):
            tensors = [torch.from_numpy(array).to(self.device, non_blocking=True) for array in arrays]
            self.copy_done[slot].record(self.stream)
        compute_stream.wait_stream(self.stream)
        for tensor in tensors:
            tensor.record_stream(compute_stream)
        self._record_time()
        return tensors

    def wait_until_free(self, slot: int) -> None:
        self.copy_done[slot].synchronize()

    def close(self) -> None:
        self.stream.synchronize()
        if self.is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self.address)

    def _pin(self, num_bytes: int) -> bool:
        try:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.address, num_bytes, 0))
        except RuntimeError as error:
            log.warning("The data loader's memory cannot be pinned (%s), so copies to the GPU will be slower.", error)
            with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel launch.
                torch.ones(1, device=self.device)
            return False
        return True

    def _record_time(self) -> None:
        self.timing_events.append(torch.cuda.Event(enable_timing=True, blocking=True))
        self.timing_events[-1].record(torch.cuda.current_stream(self.device))
