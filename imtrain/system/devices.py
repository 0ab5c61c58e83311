"""Choose the device, and explain a GPU that torch cannot use."""

import contextlib
import logging
import os
import subprocess
from collections.abc import Iterator
from typing import Any

import torch

from imtrain.system import linux
from imtrain.system.errors import UserError, first_line

log = logging.getLogger("imtrain")

CPU = torch.device("cpu")
HIDES_ALL_GPUS = ("", "-1", "NoDevFiles")  # Values of CUDA_VISIBLE_DEVICES. SLURM sets the last one.
OLDEST_DRIVERS = {12: 525, 13: 580}  # By CUDA's major version.
# Compute capabilities. CUDA 13 starts with Turing, and torch's build for CUDA 12.6 ends before Blackwell.
MAXWELL, TURING, BLACKWELL = 5.0, 7.5, 10.0


class UnusableGpuError(UserError):
    """The machine has an NVIDIA GPU, and torch cannot compute on it."""


def choose_device(gpu: int | None = None) -> torch.device:
    """That GPU; without a number, the GPU with most free memory, or the CPU of a machine that has none.

    This leaves torch's current device as it is.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        _check_that_no_gpu_is_missed()
    if gpu is not None and gpu >= count:
        raise UserError(f"GPU {gpu} is asked for, but torch sees {count}. Choose another GPU, or the CPU.")
    if count == 0:
        return CPU
    try:
        if gpu is None:
            gpu = max(range(count), key=_free_megabytes) if count > 1 else 0
        # Only running a kernel shows whether this build of torch has kernels for the GPU.
        torch.ones(1, device=torch.device("cuda", gpu))
    except RuntimeError as error:
        if gpu is not None and "no kernel image" in str(error):
            major, minor = torch.cuda.get_device_capability(gpu)
            raise UnusableGpuError(
                f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(gpu)}. "
                + _build_to_install(_driver_version(), major + minor / 10)
            ) from error
        raise UserError(
            f"torch cannot use the GPU: {first_line(error).rstrip('.')}. "
            "If other programs are using it, choose another one with CUDA_VISIBLE_DEVICES."
        ) from error
    return torch.device("cuda", gpu)


def named_device(name: torch.device | str | int) -> torch.device:
    """The device that torch would take this for."""
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UserError(f"imtrain cannot run on the device {name!r}. Give 'cpu', 'cuda' or one such as 'cuda:1'.")
    if device.type == "cpu":
        return CPU
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return choose_device(current if device.index is None else device.index)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a GPU this thread's current one inside a `with` block. Streams, events and autocast all go by that."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with on_device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(linux.cpu_features())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


@contextlib.contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # torch has a class only for its own GPU allocator's error, and not for the driver's or the CPU's.
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in first_line(error):
            raise UserError(f"the GPU is out of memory. {remedy}") from error
        if "DefaultCPUAllocator" in first_line(error):
            raise UserError(f"the machine is out of memory. {remedy}") from error
        raise


def _nvidia_smi(field: str, *more: str) -> subprocess.CompletedProcess[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *more]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return subprocess.CompletedProcess(command, 1, "", "")


def _number_from_nvidia_smi(field: str, *more: str) -> float | None:
    """Of the first GPU. A version such as 550.54.14 gives 550.54."""
    try:
        return float(".".join(_nvidia_smi(field, *more).stdout.split()[0].split(".")[:2]))
    except (IndexError, ValueError):
        return None


def _driver_version() -> float | None:
    return _number_from_nvidia_smi("driver_version")


def _free_megabytes(gpu: int) -> float:
    # Asking torch would leave a CUDA context on each of the other people's GPUs.
    free = _number_from_nvidia_smi("memory.free", f"--id=GPU-{torch.cuda.get_device_properties(gpu).uuid}")
    return torch.cuda.mem_get_info(gpu)[0] / 2**20 if free is None else free


def _build_to_install(driver: float | None, capability: float | None) -> str:
    """What is not known is taken to be recent."""
    driver, capability = driver or OLDEST_DRIVERS[13], capability or TURING
    if capability < MAXWELL:
        return "No current build of torch supports so old a GPU."
    cuda = 12 if capability < TURING or (capability < BLACKWELL and driver < OLDEST_DRIVERS[13]) else 13
    build = "CUDA 12.6 (cu126)" if cuda == 12 else "CUDA 13.0 (cu130)"
    update = f", and NVIDIA's driver {OLDEST_DRIVERS[cuda]} or newer" if driver < OLDEST_DRIVERS[cuda] else ""
    return f"Install torch 2.14 and torchvision in their builds for {build}, as pytorch.org describes{update}."


def _check_driver(complaint: str) -> None:
    """For when nvidia-smi lists no GPU. `complaint` is what it has printed, or empty if it is not installed."""
    if "No devices were found" in complaint:  # The driver works, and this job has been given no GPU.
        return
    has_loaded_driver = "Failed to initialize NVML" in complaint and "Not Loaded" not in complaint
    if has_loaded_driver or (complaint and linux.has_nvidia_gpu()):
        raise UnusableGpuError(
            f'NVIDIA\'s driver does not work: nvidia-smi says "{complaint.splitlines()[0]}". '
            "Restart the machine or the container, or install the driver again."
        )
    if linux.has_nvidia_gpu():  # No refusal, as a container that needs no GPU may be placed on any machine.
        log.warning("Using the CPU: the machine has an NVIDIA GPU, but no driver, or this container was not given it.")


def _check_that_no_gpu_is_missed() -> None:
    """For when torch sees no GPU. A machine that only has NVIDIA's tools, as a cluster's CPU nodes do, passes."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in HIDES_ALL_GPUS:
        return
    names = _nvidia_smi("name")
    answer = (names.stdout + names.stderr).strip()
    if names.returncode or not answer:
        _check_driver(answer)
        return
    driver, cuda = _driver_version(), torch.version.cuda
    install = _build_to_install(driver, _number_from_nvidia_smi("compute_cap"))
    if cuda is None:
        cause = f"it was built without CUDA. {install}"
    elif driver and driver < (oldest := OLDEST_DRIVERS.get(int(cuda.split(".")[0]), 0)):
        cause = f"its CUDA {cuda} needs driver {oldest}, and the machine has {int(driver)}. {install}"
    elif visible:
        cause = f"it finds no GPU under CUDA_VISIBLE_DEVICES={visible}. Correct that variable, or unset it."
    else:
        cause = "CUDA does not start. To see why, run: python -c 'import torch; torch.cuda.init()'."
    raise UnusableGpuError(f"torch {torch.__version__} cannot use the {names.stdout.splitlines()[0]}, as {cause}")
