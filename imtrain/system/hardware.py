"""What this process may use of its machine: cores, worker processes and memory."""

import multiprocessing
import os
import resource
import sys
from typing import NamedTuple

import psutil

from imtrain.system import linux

DEFAULT_MAX_WORKERS = 64  # More would outrun the one process that takes their results.
FILES_PER_WORKER = 3


def core_share(masks: list[set[int]] | None = None) -> int:
    """This process's cores, given the affinity masks of all the ranks on its node."""
    mine = linux.usable_cores()
    masks = masks or [mine]
    # A core that several ranks may use counts for each of them in part.
    share = sum(1 / max(1, sum(core in mask for mask in masks)) for core in mine)
    share = min([share, *(cores / len(masks) for cores in linux.cgroup_core_limits())])
    return max(1, int(share + 1e-6))  # Three thirds may add up to a hair less than one.


def _ulimit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def max_open_files() -> int:
    return _ulimit(resource.RLIMIT_NOFILE)


def worker_count(cores: int, asked: int | None = None) -> int:
    """How many worker processes to start. They may take half of the files that `ulimit -n` allows."""
    if multiprocessing.current_process().daemon:  # The workers of a Pool or a DataLoader may not have children.
        return 0
    return min(DEFAULT_MAX_WORKERS if asked is None else asked, cores, max_open_files() // 2 // FILES_PER_WORKER)


def is_forked_child() -> bool:
    """Whether the caller's program has forked this process. Neither OpenMP's threads nor CUDA survive a fork."""
    return multiprocessing.parent_process() is not None and multiprocessing.get_start_method() == "fork"


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: int
    """This includes the page cache."""


def memory_limits() -> list[Memory]:
    """For this node. Where SLURM polls in place of using cgroups, only its variables tell."""
    limits = [Memory(*limit) for limit in linux.cgroup_memory_limits()]
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    granted = (per_node or per_cpu * cpus) * 2**20
    return [*limits, Memory(granted, granted)] if granted else limits


def job_memory() -> Memory:
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *memory_limits()]
    return Memory(min(each.total for each in bounds), min(each.free for each in bounds))


def mappable_bytes() -> int:
    """The largest file that this process should map, by `ulimit -f` and `-v`. It leaves most addresses to the run."""
    free_addresses = _ulimit(resource.RLIMIT_AS) - psutil.Process().memory_info().vms
    return min(_ulimit(resource.RLIMIT_FSIZE) - 1, free_addresses // 4)
