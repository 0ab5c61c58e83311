"""What this process may use: cores, memory and a device."""

import os
import subprocess
from pathlib import Path

import psutil
import torch

from imtrain.system.errors import UserError
from imtrain.system.limits import Memory, core_limits, memory_limits


def core_share(masks: list[set[int]] | None = None) -> int:
    """This process's cores, given the affinity masks of all the ranks on its node."""
    mine = os.sched_getaffinity(0)
    masks = masks or [mine]
    # A core that several ranks may use counts for each of them in part.
    share = sum(1 / max(1, sum(core in mask for mask in masks)) for core in mine)
    share = min([share, *(cores / len(masks) for cores in core_limits())])
    return max(1, int(share + 1e-6))  # Three thirds may add up to a hair less than one.


def job_memory() -> Memory:
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *memory_limits()]
    return Memory(min(each.total for each in bounds), min(each.free for each in bounds))


def choose_device(gpu: int | None = None) -> torch.device:
    """That GPU; without a number, the GPU with most free memory, else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpu is not None and gpu >= count:
        raise UserError(f"GPU {gpu} is asked for, but torch sees {count}. Change --gpu, or use --dist_mode cpu.")
    if count == 0:
        return torch.device("cpu")
    if gpu is None:
        gpu = max(range(count), key=_free_megabytes) if count > 1 else 0
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def _free_megabytes(gpu: int) -> int:
    # Asking torch would leave a CUDA context on each of the other people's GPUs.
    uuid = torch.cuda.get_device_properties(gpu).uuid
    query = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(query, capture_output=True, check=True).stdout)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return torch.cuda.mem_get_info(gpu)[0] // 2**20


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"
