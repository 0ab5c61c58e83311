"""Hand a slot of the loader's ring to the device, and time how long the device waits for it."""

import contextlib
import logging
import time
from collections import deque

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger("imtrain")

BATCHES_AHEAD_OF_GPU = 2


class CpuHandover:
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


class GpuHandover:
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
