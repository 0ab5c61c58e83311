"""Time how long a rank waits for the others."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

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
