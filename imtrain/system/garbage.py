"""Python's garbage collector makes importing torch and timm a third slower, and adds a second to the exit."""

import atexit
import contextlib
import gc
import os
import sys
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


def skip_collection_at_exit() -> None:
    """For a command that has succeeded. Exit handlers still run, and open files are still flushed."""
    gc.freeze()
    if sys.stderr:
        atexit.register(_hide_native_stderr)


def _hide_native_stderr() -> None:
    """Triton's C++ bindings would list their uncollected objects as leaks. Python's own messages still show."""
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
