"""File operations: atomic writes, retries after temporary I/O errors, folder locks and the cache folder."""

import contextlib
import csv
import errno
import glob
import io
import json
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from imtrain.system.errors import UserError
from imtrain.system.locks import UNSUPPORTED, LockHeldError, locked

# Wait out I/O errors that pass, such as a network folder that is away for a moment.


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


class Retrier:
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


# Files that appear whole or not at all, held folders, and the cache folder.


PARTIAL_SUFFIX, LOCK = ".partial", ".lock"
OWN_PREFIX = "." + "[0-9a-f]" * 8  # A glob pattern for how the names of `atomic_write`'s partial files begin.
ABANDONED_SECONDS = 3600  # A partial file that is older was left by a kill.
FORMULA_STARTS = tuple("=+-@\t\r")
ID = re.compile(r"[\w.-]+")
MAY_HOLD_FORMULA = re.compile("\0[ =+\\-@\t\r]")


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
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:  # Some cluster file systems cannot.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and synced. A failure leaves the old file and no other."""
    partial = path.with_name(
        f".{secrets.token_hex(4)}.{path.name}{PARTIAL_SUFFIX}"
    )  # Its own, in case another writes too.
    for leftover in path.parent.glob(f"{OWN_PREFIX}.{glob.escape(path.name)}{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                leftover.unlink()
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


def append_bytes(path: Path, content: bytes) -> None:
    def append() -> None:
        with writing_to(path), open(path, "ab") as file:
            file.write(content)

    Retrier().retry(append, path)


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(strict_json(values), indent=2) + "\n")


def strict_json(values: dict[str, Any]) -> dict[str, Any]:
    """With None for each number that is not finite, which JSON cannot hold."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in values.items()}


def with_lists(value: Any) -> Any:
    """With a list in place of each tuple, as the value would come back from JSON or plain YAML."""
    if isinstance(value, dict):
        return {key: with_lists(item) for key, item in value.items()}
    return list(map(with_lists, value)) if isinstance(value, list | tuple) else value


def _inert(cell: object) -> object:
    """Text that a spreadsheet cannot take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell


def _csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def csv_text(rows: Iterable[Sequence[object]], keeps_ids: bool = False) -> str:
    """`keeps_ids` leaves words such as -1 and -x7Qz as they are, for a machine to compare. They can call nothing."""
    return _csv((cell if keeps_ids and ID.fullmatch(str(cell)) else _inert(cell) for cell in row) for row in rows)


def write_columns(path: Path, header: list[str], columns: Iterable[list[str]]) -> None:
    """A long CSV table of text. One search spares most columns a look at each of their cells."""
    safe = [map(_inert, cells) if MAY_HOLD_FORMULA.search("\0".join(["", *cells])) else cells for cells in columns]
    write_text(path, _csv([header]) + _csv(zip(*safe, strict=True)))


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
    with locked(cache_dir() / f"{name}{LOCK}", waits=True):
        yield


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Make the folder and hold it for this process. The lock is not passed to workers and ends with the process."""
    with contextlib.ExitStack() as held:
        try:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(folder / LOCK, waits=False))
        except LockHeldError as error:
            raise UserError(f"{folder} is in use by a live process. Wait for it, or choose another folder.") from error
        for leftover in folder.glob(f"{OWN_PREFIX}.*{PARTIAL_SUFFIX}"):  # Of a process that was killed while it wrote.
            if leftover.is_file():
                leftover.unlink()
        yield


def check_is_new(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose a new one, or remove it.")


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A folder that takes the place of `out` once it is complete."""
    check_is_new(out)
    unfinished = out.with_name(f".{out.name}{PARTIAL_SUFFIX}")
    with writing_to(out), lock_folder(unfinished):
        try:
            for leftover in unfinished.glob("[!.]*"):
                leftover.unlink()
            yield unfinished
            for lock in unfinished.glob(f"{LOCK}*"):
                lock.unlink()
            unfinished.rename(out)
            sync_folder(out.parent)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
