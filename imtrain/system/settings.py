"""The process-wide settings that a run changes, and their restoration for callers of the Python API."""

import contextlib
import logging
import os
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

from imtrain.system import linux
from imtrain.system.errors import UserError
from imtrain.system.hardware import is_forked_child

# The environment variables that a run sets for torch.distributed, Horovod and cuBLAS.
ENV_PREFIXES = ("MASTER_", "GLOO_", "HOROVOD_", "CUBLAS_")
_TRAINING_LOCK = threading.Lock()


def seed_libraries(seed: int) -> None:
    """Seed the global CPU generators, which torchvision, timm and user models rely on."""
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


def keep_freed_memory(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """When computing on the CPU, keep the memory of freed tensors for reuse inside a `with` block."""
    return linux.keep_large_buffers() if device.type == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the state of the global random generators after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # Avoid initialising CUDA.
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _restore_environment(before: dict[str, str]) -> None:
    for name in [name for name in os.environ if name.startswith(ENV_PREFIXES)]:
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
def torch_defaults() -> Iterator[None]:
    """Run the block with torch's defaults, whatever the caller's inference mode, autocast, device and dtype are."""
    with torch.inference_mode(False), contextlib.ExitStack() as modes:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            modes.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if is_forked_child():  # OpenMP would wait forever for threads that exist only in the parent.
            modes.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


@contextlib.contextmanager
def single_run_guard() -> Iterator[None]:
    """Allow one run at a time per process. Two would share the random generators, the logger and the POSIX locks."""
    if not _TRAINING_LOCK.acquire(blocking=False):
        raise UserError("imtrain.train() is already running in this process. Start each run in a separate process.")
    try:
        yield
    finally:
        _TRAINING_LOCK.release()


@contextlib.contextmanager
def preserve_settings() -> Iterator[None]:
    """Restore the caller's environment, torch settings, random generators and logging after the block."""
    logger = logging.getLogger("imtrain")
    with contextlib.ExitStack() as undo, preserve_rng_state():
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(_restore_determinism, *_determinism())
        undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        undo.callback(_restore_handlers, logger, logger.handlers)
        logger.handlers = []
        yield
