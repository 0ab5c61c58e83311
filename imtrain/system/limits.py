"""The limits that a container or a batch system sets on this job's memory and processor time."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
NO_LIMIT = 2**62  # cgroup 1 writes a number above this.


def _groups(controller: str) -> Iterator[Path]:
    """This process's own and all above it, in cgroup 1 and 2. SLURM puts the limit on the job, above the task."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / (controller if controllers else "") / each for each in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty where there is no such limit."""
    words = [word for name in names if os.access(group / name, os.R_OK) for word in (group / name).read_text().split()]
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def core_limits() -> list[float]:
    quotas = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    return [allowed_time / period for allowed_time, period in (quota for quota in quotas if len(quota) == 2)]


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: int
    """With what the system holds only as copies of files."""


def _used_memory(group: Path) -> int:
    counts = (group / "memory.stat").read_text() if os.access(group / "memory.stat", os.R_OK) else ""
    by_name = dict(line.split() for line in counts.splitlines())
    prefix = "total_" if "total_active_file" in by_name else ""  # In cgroup 1, these count the groups below too.
    copies_of_files = sum(int(by_name.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(0, sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - copies_of_files)


def memory_limits() -> list[Memory]:
    """For this node. Where SLURM polls in place of using cgroups, only its variables tell."""
    limits = [
        Memory(limit, max(0, limit - _used_memory(group)))
        for group in _groups("memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _numbers(group, name)
        if limit < NO_LIMIT
    ]
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    granted = (per_node or per_cpu * cpus) * 2**20
    return [*limits, Memory(granted, granted)] if granted else limits


def mappable_bytes() -> int:
    """The largest file that this process should map, by `ulimit -f` and `-v`. It leaves most addresses to the run."""
    file_size, addresses = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS))
    limits = [NO_LIMIT]
    if file_size != resource.RLIM_INFINITY:
        limits.append(file_size - 1)
    if addresses != resource.RLIM_INFINITY:
        limits.append((addresses - psutil.Process().memory_info().vms) // 4)
    return min(limits)
