"""Choose the device, and diagnose a GPU that torch cannot use."""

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
NO_VISIBLE_GPUS = ("", "-1", "NoDevFiles")  # Values of CUDA_VISIBLE_DEVICES. SLURM sets the last one.
MIN_DRIVERS = {12: 525, 13: 580}  # Keyed by CUDA's major version.
# Compute capabilities. CUDA 13 starts with Turing, and torch's build for CUDA 12.6 ends before Blackwell.
MAXWELL, TURING, BLACKWELL = 5.0, 7.5, 10.0


class UnusableGpuError(UserError):
    """The machine has an NVIDIA GPU, but torch cannot use it."""


def choose_device(gpu: int | None = None) -> torch.device:
    """Return the given GPU. By default, return the GPU with the most free memory, or the CPU if there is no GPU.

    This does not change torch's current device.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        _check_for_unusable_gpu()
    if gpu is not None and gpu >= count:
        raise UserError(f"GPU {gpu} was requested, but torch sees {count}. Choose another GPU, or the CPU.")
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
                + _install_advice(_driver_version(), major + minor / 10)
            ) from error
        raise UserError(
            f"torch cannot use the GPU: {first_line(error).rstrip('.')}. "
            "If other programs are using it, choose another one with CUDA_VISIBLE_DEVICES."
        ) from error
    return torch.device("cuda", gpu)


def resolve_device(name: torch.device | str | int) -> torch.device:
    """Resolve a device argument as torch would, and check that the device is usable."""
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UserError(f"imtrain cannot run on the device {name!r}. Use 'cpu', 'cuda' or, for example, 'cuda:1'.")
    if device.type == "cpu":
        return CPU
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return choose_device(current if device.index is None else device.index)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Set the thread's current GPU for the duration of a `with` block. Streams, events and autocast depend on it."""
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
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn an out-of-memory error into a UserError that ends with `remedy`."""
    try:
        yield
    except RuntimeError as error:
        # torch.OutOfMemoryError covers only torch's GPU allocator, not the driver or the CPU allocator.
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in first_line(error):
            raise UserError(f"the GPU is out of memory. {remedy}") from error
        if "DefaultCPUAllocator" in first_line(error):
            raise UserError(f"the machine is out of memory. {remedy}") from error
        raise


def _nvidia_smi(field: str, *args: str) -> subprocess.CompletedProcess[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *args]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return subprocess.CompletedProcess(command, 1, "", "")


def _number_from_nvidia_smi(field: str, *args: str) -> float | None:
    """Query a numeric field of the first GPU. A version such as 550.54.14 becomes 550.54."""
    try:
        return float(".".join(_nvidia_smi(field, *args).stdout.split()[0].split(".")[:2]))
    except (IndexError, ValueError):
        return None


def _driver_version() -> float | None:
    return _number_from_nvidia_smi("driver_version")


def _free_megabytes(gpu: int) -> float:
    # Asking torch would create a CUDA context on every GPU, including those that other people are using.
    free = _number_from_nvidia_smi("memory.free", f"--id=GPU-{torch.cuda.get_device_properties(gpu).uuid}")
    return torch.cuda.mem_get_info(gpu)[0] / 2**20 if free is None else free


def _install_advice(driver: float | None, capability: float | None) -> str:
    """Return which build of torch to install. An unknown driver or GPU is assumed to be recent."""
    driver, capability = driver or MIN_DRIVERS[13], capability or TURING
    if capability < MAXWELL:
        return "No current build of torch supports a GPU this old."
    cuda = 12 if capability < TURING or (capability < BLACKWELL and driver < MIN_DRIVERS[13]) else 13
    build = "CUDA 12.6 (cu126)" if cuda == 12 else "CUDA 13.0 (cu130)"
    update = f", and NVIDIA's driver {MIN_DRIVERS[cuda]} or newer" if driver < MIN_DRIVERS[cuda] else ""
    return f"Install torch 2.14 and torchvision for {build} from pytorch.org{update}."


def _check_driver(output: str) -> None:
    """Report a broken driver when nvidia-smi lists no GPU. `output` is empty if nvidia-smi is not installed."""
    if "No devices were found" in output:  # The driver works, but no GPU is allocated to this job.
        return
    has_loaded_driver = "Failed to initialize NVML" in output and "Not Loaded" not in output
    if has_loaded_driver or (output and linux.has_nvidia_gpu()):
        raise UnusableGpuError(
            f'NVIDIA\'s driver does not work: nvidia-smi says "{output.splitlines()[0]}". '
            "Restart the machine or the container, or reinstall the driver."
        )
    if linux.has_nvidia_gpu():  # This is not an error, because a CPU-only container may be scheduled on a GPU node.
        log.warning(
            "Using the CPU: the machine has an NVIDIA GPU, but it has no driver or this container has no access."
        )


def _check_for_unusable_gpu() -> None:
    """Raise an error if the machine has a GPU that torch does not see. CPU nodes with NVIDIA's tools installed pass."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in NO_VISIBLE_GPUS:
        return
    names = _nvidia_smi("name")
    output = (names.stdout + names.stderr).strip()
    if names.returncode or not output:
        _check_driver(output)
        return
    driver, cuda = _driver_version(), torch.version.cuda
    install = _install_advice(driver, _number_from_nvidia_smi("compute_cap"))
    if cuda is None:
        cause = f"it was built without CUDA. {install}"
    elif driver and driver < (minimum := MIN_DRIVERS.get(int(cuda.split(".")[0]), 0)):
        cause = f"its CUDA {cuda} needs driver {minimum}, but the machine has {int(driver)}. {install}"
    elif visible:
        cause = f"it finds no GPU under CUDA_VISIBLE_DEVICES={visible}. Correct that variable, or unset it."
    else:
        cause = "CUDA does not start. To see why, run: python -c 'import torch; torch.cuda.init()'."
    raise UnusableGpuError(f"torch {torch.__version__} cannot use the {names.stdout.splitlines()[0]}: {cause}")
