"""The resources that this process may use: cores, worker processes and memory."""

import multiprocessing
import os
import resource
import sys
from typing import NamedTuple

import psutil

from imtrain.system import linux

DEFAULT_MAX_WORKERS = 64  # The one process that consumes their results cannot keep up with more.
FILES_PER_WORKER = 3


def cores_per_rank(masks: list[set[int]] | None = None) -> int:
    """Return the number of cores for this rank, given the affinity masks of all ranks on its node."""
    usable = linux.usable_cores()
    masks = masks or [usable]
    # A core that several ranks may use is divided equally between them.
    cores = sum(1 / max(1, sum(core in mask for mask in masks)) for core in usable)
    cores = min([cores, *(limit / len(masks) for limit in linux.cgroup_core_limits())])
    return max(1, int(cores + 1e-6))  # In floating point, fractions may add up to slightly less than one.


def _ulimit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def max_open_files() -> int:
    return _ulimit(resource.RLIMIT_NOFILE)


def worker_count(cores: int, requested: int | None = None) -> int:
    """Return how many worker processes to start. They may use up to half of the open files that `ulimit -n` allows."""
    if multiprocessing.current_process().daemon:  # The workers of a Pool or a DataLoader may not have children.
        return 0
    limit = DEFAULT_MAX_WORKERS if requested is None else requested
    return min(limit, cores, max_open_files() // 2 // FILES_PER_WORKER)


def is_forked_child() -> bool:
    """Return whether multiprocessing forked this process. Neither OpenMP's threads nor CUDA survive a fork."""
    return multiprocessing.parent_process() is not None and multiprocessing.get_start_method() == "fork"


class Memory(NamedTuple):
    """Total and free memory in bytes."""

    total: int
    free: int
    """This includes the page cache."""


def memory_limits() -> list[Memory]:
    """Return the job's memory limits on this node. Without cgroups, only SLURM's variables reveal its limit."""
    limits = [Memory(*limit) for limit in linux.cgroup_memory_limits()]
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    allocated = (per_node or per_cpu * cpus) * 2**20
    return [*limits, Memory(allocated, allocated)] if allocated else limits


def job_memory() -> Memory:
    """Return the memory available to this job: the minimum over the machine and all limits."""
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *memory_limits()]
    return Memory(min(bound.total for bound in bounds), min(bound.free for bound in bounds))


def mappable_bytes() -> int:
    """Return the largest file size to map under `ulimit -f` and `-v`, leaving most of the address space free."""
    free_addresses = _ulimit(resource.RLIMIT_AS) - psutil.Process().memory_info().vms
    return min(_ulimit(resource.RLIMIT_FSIZE) - 1, free_addresses // 4)
