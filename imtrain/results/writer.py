"""Write checkpoints off the training thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor


class BackgroundWriter:
    """Copies a state aside, which is all that training waits for, and hands the copy to a thread."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        # Kept from save to save: copying into pages that exist is several times faster than into new ones.
        self.copies: dict[tuple[Any, ...], Tensor] = {}

    def _snapshot(self, value: Any, place: tuple[Any, ...]) -> Any:
        if isinstance(value, Tensor):
            key = (*place, value.shape, value.dtype)
            if key not in self.copies:
                self.copies[key] = torch.empty_like(value, device="cpu", pin_memory=value.is_cuda)
            return self.copies[key].copy_(value.detach(), non_blocking=True)
        if isinstance(value, dict):
            return {key: self._snapshot(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._snapshot(item, (*place, number)) for number, item in enumerate(value))
        return value

    def submit(self, state: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        self.wait()
        snapshot = self._snapshot(state, ())
        copied = torch.cuda.Event(blocking=True) if torch.cuda.is_initialized() else None
        if copied:
            copied.record()

        def finish() -> None:
            if copied:
                copied.synchronize()
            write(snapshot)

        self.writing = self.thread.submit(finish)

    def check(self) -> None:
        """Raise what a finished write has raised."""
        if self.writing and self.writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Whatever else went wrong, a save that has begun is finished."""
        self.thread.shutdown()
        self.wait()
