"""Every call that only Linux has, each with a portable fallback.

A Linux system may lack some of them too: conda's Python has no `os.memfd_create`, and sandboxes such as gVisor reject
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
NO_CGROUP_LIMIT = 2**62  # cgroup v1 reports "unlimited" as a number above this.
# Constants of Linux and glibc for which Python has no names.
MFD_CLOEXEC, MADV_POPULATE_WRITE, PR_SET_PDEATHSIG = 1, 23, 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def _call_libc(name: str, *arguments: int | bytes) -> int:
    """Call a function of the C library. If it does not exist, return -1 as a failed call would."""
    function = getattr(ctypes.CDLL(None), name, None)
    return function(*arguments) if function else -1


def _read(file: Path) -> str:
    """Return a file's text, or an empty string if this system does not have the file."""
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
    """Return whether there is an NVIDIA GPU on the PCI bus, with or without a driver."""
    return any(
        _read(device / "vendor").strip() == NVIDIA and _read(device / "class").startswith(DISPLAY_CONTROLLER)
        for device in PCI_DEVICES.glob("*")
    )


def pid_namespace() -> int:
    """Return an ID of the PID namespace. Processes on one machine with the same ID can refer to each other by PID."""
    with contextlib.suppress(OSError):
        return (PROC / "self/ns/pid").stat().st_ino
    return 0


# The limits of a container or a batch job


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups (v1 and v2) and their ancestors. SLURM limits the job, a parent of the task."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, leaf = CGROUPS / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (root / group for group in (leaf, *leaf.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Read the numbers in a cgroup's files. The list is empty if no limit is set."""
    words = [word for name in names for word in _read(group / name).split()]
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def cgroup_core_limits() -> list[float]:
    """Return each CPU quota as a number of cores."""
    quotas = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _cgroups("cpu"))
    return [allowed_time / period for allowed_time, period in (quota for quota in quotas if len(quota) == 2)]


def _used_memory(group: Path) -> int:
    """Return a cgroup's memory use without the page cache, which the kernel can reclaim."""
    by_name = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    prefix = "total_" if "total_active_file" in by_name else ""  # In cgroup v1, these include the child groups.
    page_cache = sum(int(by_name.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(0, sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - page_cache)


def cgroup_memory_limits() -> list[tuple[int, int]]:
    """Return (limit, free) in bytes for each memory limit."""
    return [
        (limit, max(0, limit - _used_memory(group)))
        for group in _cgroups("memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _numbers(group, name)
        if limit < NO_CGROUP_LIMIT
    ]


# Shared memory


def memory_file(name: str) -> tuple[int, int]:
    """Create an anonymous file, which is freed even if the run is killed. Return its descriptor and its capacity.

    A memfd is not limited by the size of /dev/shm. The fallback is a temporary file, which must not fill its disk.
    """
    if (descriptor := _call_libc("memfd_create", name.encode(), MFD_CLOEXEC)) >= 0:
        return descriptor, sys.maxsize
    descriptor, path = tempfile.mkstemp(prefix=name)
    os.unlink(path)
    return descriptor, shutil.disk_usage(os.path.dirname(path)).free // 2


def open_memory_file_of(pid: int, descriptor: int, name: str) -> int | None:
    """Open another process's `memory_file`, with a separate file position. Return None if it is not accessible."""
    link = PROC / f"{pid}/fd/{descriptor}"
    with contextlib.suppress(OSError):
        if name in os.readlink(link):  # In another sandbox, the same numbers may refer to an unrelated file.
            return os.open(link, os.O_RDWR)
    return None


def advance_position(descriptor: int, count: int) -> int:
    """Atomically advance a file position that forked processes share, and return the new position."""
    if platform.system() == "Linux":
        return os.lseek(descriptor, count, os.SEEK_CUR)
    # On other systems lseek may not be atomic. This locks the second byte, because the caller locks the first.
    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, 1)
    try:
        return os.lseek(descriptor, count, os.SEEK_CUR)
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, 1)


def allocate_pages(memory: mmap.mmap, start: int, end: int) -> None:
    """Pre-fault a range of pages, which is cheaper than one fault per page. This is a hint, and needs Linux 5.14."""
    first_page = start - start % mmap.PAGESIZE
    if platform.system() == "Linux":
        with contextlib.suppress(OSError):
            memory.madvise(MADV_POPULATE_WRITE, first_page, end - first_page)


# Worker processes


def message_sockets() -> tuple[socket.socket, socket.socket]:
    """Return a connected socket pair that delivers each message intact to exactly one of its readers."""
    with contextlib.suppress(AttributeError, OSError):
        return socket.socketpair(type=socket.SOCK_SEQPACKET)
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)  # macOS buffers only 4 kB by default.
    return sender, receiver


def exit_with_parent(parent: int) -> None:
    """Make this process exit when its parent does, even if the parent is killed or this process is busy."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(0)

    if _call_libc("prctl", PR_SET_PDEATHSIG, signal.SIGKILL) != 0:
        threading.Thread(target=watch, daemon=True).start()


# glibc's allocator


def _tune_malloc(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":  # Other C libraries number the settings differently.
        for setting, value in settings.items():
            _call_libc("mallopt", setting, value)


def keep_small_buffers() -> None:
    """Make malloc reuse buffers of up to 32 MB, such as decoded images. These are glibc's adaptive maxima."""
    _tune_malloc({M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 * 2**20, M_TRIM_THRESHOLD: 64 * 2**20})


@contextlib.contextmanager
def keep_large_buffers() -> Iterator[None]:
    """Make malloc keep all freed memory. By default it unmaps large tensors, so every step pays for page faults."""
    _tune_malloc({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1})
    try:
        yield
    finally:
        keep_small_buffers()  # glibc has no way to query its previous settings.
        _call_libc("malloc_trim", 0)
