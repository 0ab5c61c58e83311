"""Locks that end with their process, also on file systems that have none, or whose locks hold on one machine only."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from imtrain.system import linux
from imtrain.system.errors import exit_now

UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
BEAT_SECONDS, SILENT_SECONDS, POLL_SECONDS = 1.0, 20.0, 0.1


class LockHeldError(Exception):
    """A live process holds the lock."""


class _Owner(NamedTuple):
    """What a lease's file holds. `beat` changes for as long as the process lives."""

    machine: str
    container: int
    pid: int
    started: float
    beat: str

    @classmethod
    def now(cls) -> "_Owner":
        started = psutil.Process().create_time()
        return cls(linux.machine_id(), linux.pid_namespace(), os.getpid(), started, secrets.token_hex(8))

    def is_running_here(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return False


def _read(file: Path) -> bytes | None:
    """Opening it anew makes a network file system fetch it anew."""
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None


def _is_abandoned(file: Path, content: bytes, has_lock: bool) -> bool:
    with contextlib.suppress(ValueError, TypeError):  # It may be half written.
        owner, me = _Owner(*json.loads(content)), _Owner.now()
        if owner.machine == me.machine and (has_lock or owner.container == me.container):
            return has_lock or not owner.is_running_here()
    deadline = time.monotonic() + SILENT_SECONDS
    while time.monotonic() < deadline:
        if _read(file) != content:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _remove_abandoned(file: Path, content: bytes) -> None:
    """One at a time, or the slower of two processes would remove the lease that the faster has just taken."""
    turn = file.with_name(f"{file.name}.turn")
    try:
        turn.mkdir()
    except FileExistsError:
        time.sleep(BEAT_SECONDS)  # After that, it is gone, or was left by a kill.
    else:
        if _read(file) == content:
            file.unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        turn.rmdir()


def _take(file: Path, waits: bool, has_lock: bool) -> int:
    while True:
        with contextlib.suppress(FileExistsError):
            return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        if (content := _read(file)) is not None and _is_abandoned(file, content, has_lock):
            _remove_abandoned(file, content)
        elif file.exists() and not waits:
            raise LockHeldError
        else:
            time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def _leased(file: Path, waits: bool, has_lock: bool) -> Iterator[None]:
    """Making a file is atomic where locking is not. A thread keeps changing it, as a sign of life."""
    descriptor, owner, released = _take(file, waits, has_lock), _Owner.now(), threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):  # The disk may be full, or away for a moment.
            os.pwrite(descriptor, json.dumps(owner._replace(beat=secrets.token_hex(8))).encode(), 0)
            os.fsync(descriptor)

    def is_lost() -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return _Owner(*json.loads(file.read_bytes()))._replace(beat=owner.beat) != owner
        return False

    def keep_beating() -> None:
        while not released.wait(BEAT_SECONDS):
            if not waits and is_lost() and not released.is_set():  # Going on would write over the other's files.
                exit_now(1, f"error: another process took {file.parent} over while this one was suspended.\n")
            beat()
        os.close(descriptor)

    beat()
    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        with contextlib.suppress(OSError):
            if not is_lost():
                file.unlink()


@contextlib.contextmanager
def locked(file: Path, waits: bool) -> Iterator[None]:
    """A lock that `waits` only saves work. Any other guards a run, and so holds between machines in every case."""
    with open(file, "a") as lock, contextlib.ExitStack() as lease:
        has_lock = True
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise LockHeldError from error
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            has_lock = False
        if not (has_lock and waits):
            lease.enter_context(_leased(file.with_name(f"{file.name}.owner"), waits, has_lock))
        yield
