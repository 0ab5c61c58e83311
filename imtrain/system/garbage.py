"""Looking for garbage after every 700 new objects makes importing torch and timm a third slower."""

import contextlib
import gc
from collections.abc import Iterator


def collect_rarely() -> None:
    """For a command, before its imports."""
    gc.set_threshold(100_000)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a user's program, which gets its setting back."""
    before = gc.get_threshold()
    collect_rarely()
    try:
        yield
    finally:
        gc.set_threshold(*before)
