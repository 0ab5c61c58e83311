"""The process-wide settings that a run changes, and how to put them back for a program that goes on."""

import contextlib
import ctypes
import logging
import os
import platform
import random
from collections.abc import Iterator

import numpy as np
import torch

# glibc's names for the settings of `mallopt`.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
# What a run sets for torch.distributed, Horovod and cuBLAS.
VARIABLE_PREFIXES = ("MASTER_", "GLOO_", "HOROVOD_", "CUBLAS_")


def seed_libraries(seed: int) -> None:
    """Seed the global CPU generators, which torchvision, timm and models draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_everything(seed: int, device: torch.device) -> None:
    seed_libraries(seed % 2**32)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def keep_small_buffers() -> None:
    """As glibc ends up in a program that frees tensors. Each decoded image then reuses the last one's memory."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * 2**20)


@contextlib.contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """By default glibc returns each large tensor to the system, and the next step pays for every page again."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        keep_small_buffers()  # glibc cannot be asked for the settings that it had.
        libc.malloc_trim(0)


@contextlib.contextmanager
def restored_generators() -> Iterator[None]:
    """Leave the global random generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Asking a GPU that the program has not used would take memory on it.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _restore_variables(before: dict[str, str]) -> None:
    for name in [name for name in os.environ if name.startswith(VARIABLE_PREFIXES)]:
        if name in before:
            os.environ[name] = before[name]
        else:
            del os.environ[name]


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _restore_determinism(enabled: bool, warn_only: bool) -> None:
    if _determinism() != (enabled, warn_only):  # Setting it imports the compiler, which takes a second.
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _restore_handlers(logger: logging.Logger, handlers: list[logging.Handler]) -> None:
    for handler in logger.handlers:
        handler.close()
    logger.handlers = handlers


@contextlib.contextmanager
def restored_settings() -> Iterator[None]:
    """Let a run change what it likes, and afterwards give the caller's program its own settings back."""
    logger = logging.getLogger("imtrain")
    with contextlib.ExitStack() as undo, restored_generators(), torch.enable_grad():
        undo.callback(_restore_variables, dict(os.environ))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        undo.callback(_restore_determinism, *_determinism())
        undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        undo.callback(_restore_handlers, logger, logger.handlers)
        logger.handlers = []
        yield
