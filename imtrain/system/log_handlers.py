"""Where the log's lines go. A line that cannot be written is lost in silence, and never ends a run."""

import contextlib
import logging
import sys
from pathlib import Path

from tqdm import tqdm


class ConsoleHandler(logging.Handler):
    """Writes above the progress bar, to whatever the standard streams are at that moment."""

    def __init__(self, rank: int) -> None:
        super().__init__(logging.WARNING if rank else logging.INFO)
        self.setFormatter(logging.Formatter(f"[rank {rank}] %(message)s" if rank else "%(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"  # A StringIO has none.
        text = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
        with contextlib.suppress(OSError):
            tqdm.write(f"{text}\n", stream, end="")  # One write, so that the ranks' lines do not mingle.
            stream.flush()


class LogFileHandler(logging.FileHandler):
    def __init__(self, file: Path | str) -> None:
        super().__init__(file, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next save, and not at every line."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()
