"""The limits that a container or a batch system sets on this job's memory and processor time."""

import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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


def memory_limits() -> list[int]:
    """In bytes, for this node. Where SLURM polls in place of using cgroups, only its variables tell."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [limit for group in _groups("memory") for name in names for limit in _numbers(group, name)]
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    megabytes = per_node or per_cpu * cpus
    return [*limits, megabytes * 2**20] if megabytes else limits
