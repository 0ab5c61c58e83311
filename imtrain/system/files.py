"""Files that appear whole or not at all, locks, and the cache folder."""

import contextlib
import csv
import errno
import fcntl
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from imtrain.system.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    """Some cluster file systems have no locks, or cannot sync a folder. A run goes on without."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
            raise


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Report a failed write by its path and cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save hides the OSError behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"cannot write {path}: {cause.strerror or cause}. Mend that or write elsewhere.") from error


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with _where_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and synced. A failure leaves the old file and no other."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with writing_to(path):
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # A file name need not be valid UTF-8.


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(strict_json(values), indent=2) + "\n")


def strict_json(values: dict[str, Any]) -> dict[str, Any]:
    """With None for each number that is not finite, which JSON cannot hold."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in values.items()}


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which no text cell can be taken for a formula by a spreadsheet."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "imtrain"
    folder = Path(os.environ.get("IMTRAIN_CACHE") or default)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UserError(f"cannot write to the cache folder {folder}. Set IMTRAIN_CACHE to a writable folder.")
    return folder


@contextlib.contextmanager
def one_at_a_time(name: str) -> Iterator[None]:
    """The first process to come does the work (a scan, a download); the others wait, then find it done."""
    with open(cache_dir() / f"{name}.lock", "w") as lock:
        with _where_supported():
            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Make the folder and hold it for this process. The lock is not passed to workers and ends with the process."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = open(folder / ".lock", "w")
    with lock:
        try:
            with _where_supported():
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"{folder} is in use by a live process. Wait for it, or choose another folder.") from error
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):  # Of a process that was killed while it wrote.
            if leftover.is_file():
                leftover.unlink()
        yield
