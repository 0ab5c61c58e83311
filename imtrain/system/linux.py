"""Every call that only Linux has, each with a portable fallback.

A Linux system may lack some of them too: conda's Python has no `os.memfd_create`, and sandboxes such as gVisor refuse
several system calls. None of these functions fails for that reason.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
PCI_DEVICES, NVIDIA, DISPLAY_CONTROLLER = Path("/sys/bus/pci/devices"), "0x10de", "0x03"
NO_CGROUP_LIMIT = 2**62  # cgroup 1 writes a number above this.
# Constants of Linux and glibc for which Python has no names.
MFD_CLOEXEC, MADV_POPULATE_WRITE, PR_SET_PDEATHSIG = 1, 23, 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def _call_libc(name: str, *arguments: int | bytes) -> int:
    """Returns -1, as a failed call does, if the C library has no such function."""
    function = getattr(ctypes.CDLL(None), name, None)
    return function(*arguments) if function else -1


def _read(file: Path) -> str:
    """Returns an empty text if the system has no such file."""
    try:
        return file.read_text()
    except OSError:
        return ""


# The machine


def usable_cores() -> set[int]:
    with contextlib.suppress(AttributeError, OSError):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_features() -> set[str]:
    return set(_read(PROC / "cpuinfo").split())


def has_nvidia_gpu() -> bool:
    """On the PCI bus, whether or not it has a driver."""
    return any(
        _read(device / "vendor").strip() == NVIDIA and _read(device / "class").startswith(DISPLAY_CONTROLLER)
        for device in PCI_DEVICES.glob("*")
    )


def machine_id() -> str:
    """The same in all containers on a machine, where Linux tells."""
    return _read(PROC / "sys/kernel/random/boot_id").strip() or socket.gethostname()


def pid_namespace() -> int:
    """Process ids mean the same to all processes of a machine for which this is equal."""
    with contextlib.suppress(OSError):
        return (PROC / "self/ns/pid").stat().st_ino
    return 0


# The limits of a container or a batch job


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's own and all above it, in cgroup 1 and 2. SLURM puts the limit on the job, above the task."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / (controller if controllers else "") / each for each in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty where there is no such limit."""
    words = [word for name in names for word in _read(group / name).split()]
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def cgroup_core_limits() -> list[float]:
    quotas = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _cgroups("cpu"))
    return [allowed_time / period for allowed_time, period in (quota for quota in quotas if len(quota) == 2)]


def _used_memory(group: Path) -> int:
    """Without the page cache, which the system gives up when memory is needed."""
    by_name = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    prefix = "total_" if "total_active_file" in by_name else ""  # In cgroup 1, these count the groups below too.
    page_cache = sum(int(by_name.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(0, sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - page_cache)


def cgroup_memory_limits() -> list[tuple[int, int]]:
    """Each limit, and how much of it is free, in bytes."""
    return [
        (limit, max(0, limit - _used_memory(group)))
        for group in _cgroups("memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _numbers(group, name)
        if limit < NO_CGROUP_LIMIT
    ]


# Shared memory


def memory_file(name: str) -> tuple[int, int]:
    """The descriptor of a file that is freed however the run ends, and how many bytes may be put into it.

    A memfd is not bound by the size of /dev/shm. Without one, a temporary file serves, which must not fill its disk.
    """
    if (descriptor := _call_libc("memfd_create", name.encode(), MFD_CLOEXEC)) >= 0:
        return descriptor, sys.maxsize
    descriptor, path = tempfile.mkstemp(prefix=name)
    os.unlink(path)
    return descriptor, shutil.disk_usage(os.path.dirname(path)).free // 2


def open_memory_file_of(pid: int, descriptor: int, name: str) -> int | None:
    """A descriptor, with a position of its own, for another process's `memory_file`. None if there is no way to it."""
    link = PROC / f"{pid}/fd/{descriptor}"
    with contextlib.suppress(OSError):
        if name in os.readlink(link):  # In another sandbox, the same numbers may stand for any file.
            return os.open(link, os.O_RDWR)
    return None


def advance_position(descriptor: int, count: int) -> int:
    """Move a file's position in one step, although forked processes share it. Returns the new position."""
    if platform.system() == "Linux":
        return os.lseek(descriptor, count, os.SEEK_CUR)
    # Elsewhere lseek may not be atomic. The lock is on the second byte, which leaves the first to the caller.
    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, 1)
    try:
        return os.lseek(descriptor, count, os.SEEK_CUR)
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, 1)


def allocate_pages(memory: mmap.mmap, start: int, end: int) -> None:
    """One call costs less than a page fault for each page. It is only a hint, which Linux has known since 5.14."""
    first_page = start - start % mmap.PAGESIZE
    if platform.system() == "Linux":
        with contextlib.suppress(OSError):
            memory.madvise(MADV_POPULATE_WRITE, first_page, end - first_page)


# Worker processes


def message_sockets() -> tuple[socket.socket, socket.socket]:
    """A connected pair, on which each message reaches one of any number of readers, whole."""
    with contextlib.suppress(AttributeError, OSError):
        return socket.socketpair(type=socket.SOCK_SEQPACKET)
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)  # macOS would hold only 4 kB of messages.
    return sender, receiver


def end_with_parent(parent: int) -> None:
    """Make this process end when its parent does, however suddenly, and also in the middle of a long task."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(0)

    if _call_libc("prctl", PR_SET_PDEATHSIG, signal.SIGKILL) != 0:
        threading.Thread(target=watch, daemon=True).start()


# glibc's allocator


def _tune_malloc(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":  # Other libraries number the settings in other ways.
        for setting, value in settings.items():
            _call_libc("mallopt", setting, value)


def keep_small_buffers() -> None:
    """As glibc ends up in a program that frees tensors. Each decoded image then reuses the last one's memory."""
    _tune_malloc({M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 * 2**20, M_TRIM_THRESHOLD: 64 * 2**20})


@contextlib.contextmanager
def keeping_large_buffers() -> Iterator[None]:
    """By default glibc returns each large tensor to the system, and the next step pays for every page again."""
    _tune_malloc({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1})
    try:
        yield
    finally:
        keep_small_buffers()  # glibc cannot be asked for the settings that it had.
        _call_libc("malloc_trim", 0)
