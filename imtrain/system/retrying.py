"""Wait out I/O errors that pass, such as a network folder that is away for a moment."""

import errno
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

OUTAGE_SECONDS = 30.0
MISSING_FILE_SECONDS = 2.0  # A file that is missing from a folder that is there has most likely been deleted.
REST = 50  # After waiting in vain, do not wait again for this many times as long.
# By name, as not every system has all of them.
PASSING = frozenset(
    "ENOENT EIO ESTALE EAGAIN EBUSY ETIMEDOUT ENOTCONN ECONNABORTED ECONNRESET EHOSTDOWN EHOSTUNREACH "
    "ENETDOWN ENETUNREACH ENODEV EREMOTEIO EMFILE ENFILE".split()
)


def may_pass(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in PASSING


class Patience:
    """Remembers what it has given up on, so that errors that stay cost little time."""

    def __init__(self) -> None:
        self.given_up: set[str] = set()
        self.rests_until: dict[float, float] = {}
        """By the length of the wait that was in vain."""

    def retry[T](self, action: Callable[[], T], path: Path | str) -> T:
        """`action` uses `path`. It may raise an OSError, or another error that an OSError has caused."""
        first_failure, pause = None, 0.02
        while True:
            try:
                return action()
            except Exception as error:
                cause = error if isinstance(error, OSError) else error.__cause__
                if not may_pass(cause) or str(path) in self.given_up:
                    raise
                is_deleted = isinstance(cause, FileNotFoundError) and _stands_in_a_folder(path)
                seconds, now = MISSING_FILE_SECONDS if is_deleted else OUTAGE_SECONDS, time.monotonic()
                if now < self.rests_until.get(seconds, -math.inf):
                    raise
                first_failure = first_failure or now
                if now - first_failure > seconds:
                    self.given_up.add(str(path))
                    self.rests_until[seconds] = now + REST * seconds
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 0.5)


def _stands_in_a_folder(path: Path | str) -> bool:
    """Whether the file's folder is there while the file is not. Both may just have come back."""
    real = os.path.realpath(path)
    return os.path.isdir(os.path.dirname(real)) and not os.path.exists(real)
