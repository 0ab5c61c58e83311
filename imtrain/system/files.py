"""File operations: retries after transient I/O errors, atomic writes, JSON and CSV output, and locks."""

import ast
import contextlib
import csv
import errno
import fcntl
import glob
import io
import json
import math
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from imtrain.system.errors import UserError, exit_now

if TYPE_CHECKING:
    import filelock

OUTAGE_SECONDS = 30.0
MISSING_FILE_SECONDS = 2.0  # If its folder still exists, a missing file has most likely been deleted.
COOLDOWN_FACTOR = 50  # After a timeout, errors are not retried for this multiple of the timeout.
# These are names, because not every system defines all of them.
TRANSIENT_ERRORS = frozenset(
    "ENOENT EIO ESTALE EAGAIN EBUSY ETIMEDOUT ENOTCONN ECONNABORTED ECONNRESET EHOSTDOWN EHOSTUNREACH "
    "ENETDOWN ENETUNREACH ENODEV EREMOTEIO EMFILE ENFILE".split()
)
UNSUPPORTED_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)

PARTIAL_SUFFIX = ".partial"
PARTIAL_PREFIX_GLOB = "." + "[0-9a-f]" * 8
STALE_PARTIAL_SECONDS = 3600  # An older partial file was left by a killed process.

FORMULA_STARTS = tuple("=+-@\t\r")
POSSIBLE_FORMULA = re.compile("\0[ =+\\-@\t\r]")  # For cells that are joined by NUL.
PLAIN_ID = re.compile(r"[\w.-]+")

LOCK = ".lock"
LEASE_SECONDS = 20.0  # filelock requires the same value in all processes that compete for a lease.
HEARTBEAT_SECONDS = 0.5


class LockHeldError(Exception):
    """Another running process holds the lock."""


# Retries


def is_transient(error: BaseException | None) -> bool:
    """Return whether an error may go away by itself, as during a short outage of a network file system."""
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in TRANSIENT_ERRORS


class Retrier:
    """Retries file operations after transient errors. It remembers timeouts, so that permanent errors fail quickly."""

    def __init__(self) -> None:
        self.failed_paths: set[str] = set()
        self.cooldown_ends: dict[float, float] = {}  # Keyed by the timeout that expired.

    def retry[T](self, action: Callable[[], T], path: Path | str) -> T:
        """Call `action`, which accesses `path`, again while it raises a transient OSError or an error caused by one."""
        first_failure, delay = None, 0.02
        while True:
            try:
                return action()
            except Exception as error:
                cause = error if isinstance(error, OSError) else error.__cause__
                if not is_transient(cause) or str(path) in self.failed_paths:
                    raise
                is_deleted = isinstance(cause, FileNotFoundError) and _looks_deleted(path)
                timeout = MISSING_FILE_SECONDS if is_deleted else OUTAGE_SECONDS
                now = time.monotonic()
                if now < self.cooldown_ends.get(timeout, -math.inf):
                    raise
                first_failure = first_failure or now
                if now - first_failure > timeout:
                    self.failed_paths.add(str(path))
                    self.cooldown_ends[timeout] = now + COOLDOWN_FACTOR * timeout
                    raise
            time.sleep(delay)
            delay = min(2 * delay, 0.5)


def _looks_deleted(path: Path | str) -> bool:
    # The file is checked again, because it may have reappeared together with its folder.
    real_path = os.path.realpath(path)
    return os.path.isdir(os.path.dirname(real_path)) and not os.path.exists(real_path)


# Writing


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write into a UserError that names the path and the cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save wraps the OSError in a RuntimeError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"cannot write {path}: {cause.strerror or cause}. Fix that, or use another path.") from error


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, so that a rename survives a power failure."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRORS:  # Some cluster file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and synced. A failure keeps the old file."""
    for leftover in path.parent.glob(f"{PARTIAL_PREFIX_GLOB}.{glob.escape(path.name)}{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > STALE_PARTIAL_SECONDS:
                leftover.unlink()
    # The random prefix keeps concurrent writers apart.
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}{PARTIAL_SUFFIX}")
    with writing_to(path):
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            _sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # The text may contain file names that are not UTF-8.


def append_bytes(path: Path, content: bytes) -> None:
    def append() -> None:
        with writing_to(path), open(path, "ab") as file:
            file.write(content)

    Retrier().retry(append, path)


def check_is_new(out: Path) -> None:
    """Raise a UserError unless `out` is missing or an empty folder."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose a new one, or remove it.")


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a temporary folder that is renamed to `out` once it is complete."""
    check_is_new(out)
    partial = out.with_name(f".{out.name}{PARTIAL_SUFFIX}")
    with writing_to(out), lock_folder(partial):
        try:
            for leftover in partial.glob("[!.]*"):
                leftover.unlink()
            yield partial
            for lock in partial.glob(f"{LOCK}*"):
                lock.unlink()
            partial.rename(out)
            _sync_folder(out.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def cache_dir() -> Path:
    """Return imtrain's cache folder, creating it if necessary."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "imtrain"
    folder = Path(os.environ.get("IMTRAIN_CACHE") or default)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UserError(f"cannot write to the cache folder {folder}. Set IMTRAIN_CACHE to a writable folder.")
    return folder


# JSON and CSV


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(strict_json(values), indent=2) + "\n")


def save_pyobj(filename: Path | str, data: Any) -> None:
    """Write plain data as a Python literal."""
    write_text(Path(filename), repr(data) + "\n")


class _NonFiniteFloats(ast.NodeTransformer):
    """`repr` writes inf and nan as bare names, which `ast.literal_eval` rejects."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def load_pyobj(filename: Path | str) -> Any:
    """Read what `save_pyobj` wrote, without running any code."""
    try:
        return ast.literal_eval(_NonFiniteFloats().visit(ast.parse(Path(filename).read_bytes(), mode="eval")))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{filename} is damaged. Remove it, and run again with --auto_resume.") from error


def strict_json(values: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in values.items()}


def with_lists(value: Any) -> Any:
    """Convert nested tuples to lists, as a round trip through JSON or YAML would."""
    if isinstance(value, dict):
        return {key: with_lists(item) for key, item in value.items()}
    return list(map(with_lists, value)) if isinstance(value, list | tuple) else value


def _escape_formula(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def csv_text(rows: Iterable[Sequence[object]], keep_ids: bool = False) -> str:
    """Format rows as CSV, with spreadsheet formulas escaped.

    `keep_ids` leaves IDs such as -1 and -x7Qz unescaped, so that programs can match them. They cannot call a function.
    """
    return _format_csv(
        (cell if keep_ids and PLAIN_ID.fullmatch(str(cell)) else _escape_formula(cell) for cell in row) for row in rows
    )


def write_columns(path: Path, header: list[str], columns: Iterable[list[str]]) -> None:
    """Write columns of text as a CSV file. For long tables this is faster than `csv_text`."""
    # One search shows that most columns need no escaping, which avoids a call for each cell.
    escaped = [
        map(_escape_formula, cells) if POSSIBLE_FORMULA.search("\0".join(["", *cells])) else cells for cells in columns
    ]
    write_text(path, _format_csv([header]) + _format_csv(zip(*escaped, strict=True)))


# Locks


@contextlib.contextmanager
def cache_lock(name: str) -> Iterator[None]:
    """Serialise work on the cache folder, such as a download. Later processes wait, and then find the work done."""
    file = cache_dir() / f"{name}{LOCK}"
    # A lock that covers only one node is enough here: at worst, the work is done twice.
    with _os_lock(file, blocking=True) as is_locked:
        with contextlib.nullcontext() if is_locked else _lease(file, blocking=True):
            yield


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create a folder and reserve it for this process. Forked workers do not inherit the lock."""
    with contextlib.ExitStack() as locks:
        try:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                locks.enter_context(_os_lock(folder / LOCK, blocking=False))
                # The lease is always needed, because nothing tells us whether other nodes see the OS lock.
                locks.enter_context(_lease(folder / LOCK, blocking=False))
        except LockHeldError as error:
            raise UserError(f"{folder} is in use by another process. Wait for it, or choose another folder.") from error
        for leftover in folder.glob(f"{PARTIAL_PREFIX_GLOB}.*{PARTIAL_SUFFIX}"):  # A killed writer leaves these.
            if leftover.is_file():
                leftover.unlink()
        yield


@contextlib.contextmanager
def _os_lock(file: Path, blocking: bool) -> Iterator[bool]:
    """Take a POSIX lock, which ends with the process. Yield False if the file system does not support locks."""
    with open(file, "a") as lock:
        is_locked = True
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise LockHeldError from error
        except OSError as error:
            if error.errno not in UNSUPPORTED_ERRORS:
                raise
            is_locked = False
        yield is_locked


@contextlib.contextmanager
def _lease(file: Path, blocking: bool) -> Iterator[None]:
    """Hold a lease: a marker file that a heartbeat keeps fresh, which works on any file system.

    A non-blocking lease protects a folder, so the process exits if another one takes the lease over.
    """
    import filelock  # --help and the cache's locks normally do not need it.

    marker, released = file.with_name(f"{file.name}.owner"), threading.Event()

    def on_compromise(loss: filelock.LeaseCompromise) -> None:
        # filelock also stops its heartbeat after a long outage, which a run can survive, so it continues here.
        while not released.is_set():
            if (owner := lease.owner) and owner.token != loss.token and not released.is_set():
                exit_now(1, f"error: another process took over {file.parent} while this one was suspended.\n")
            with contextlib.suppress(OSError):
                os.utime(marker)
            released.wait(HEARTBEAT_SECONDS)

    lease = filelock.SoftFileLease(
        marker,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=HEARTBEAT_SECONDS,
        on_compromise=None if blocking else on_compromise,
    )
    while not _acquire_unless_alive(lease):
        if not blocking:
            raise LockHeldError
    try:
        yield
    finally:
        released.set()
        with contextlib.suppress(OSError):  # A marker that cannot be removed expires.
            lease.release()


def _acquire_unless_alive(lease: "filelock.SoftFileLease") -> bool:
    """Wait for the lease to be released or to expire. Return False at the first heartbeat of another owner."""
    import filelock

    def last_heartbeat() -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return os.stat(lease.lock_file).st_mtime_ns
        return None

    def owner_is_alive() -> bool:
        return last_heartbeat() not in (first_seen, None)

    first_seen = last_heartbeat()
    while True:
        try:
            lease.acquire(timeout=2 * LEASE_SECONDS, cancel_check=owner_is_alive)
            return True
        except filelock.Timeout:
            if first_seen is None or last_heartbeat() != first_seen:
                return False
            lease.force_break()  # filelock never expires an empty marker, which a crash can leave.
