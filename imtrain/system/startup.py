"""Start-up and exit: the garbage collector's settings, and importing train.py from an installed package."""

import atexit
import contextlib
import functools
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

SCRIPT_NAMES = ("global_utils", "utils", "train")  # Each script imports only those before it.


def reduce_gc() -> None:
    """Make garbage collection rare. At the default threshold, importing torch and timm takes a third longer."""
    gc.set_threshold(100_000)


@contextlib.contextmanager
def reduced_gc() -> Iterator[None]:
    """Make garbage collection rare inside the block, and then restore the caller's threshold."""
    before = gc.get_threshold()
    reduce_gc()
    try:
        yield
    finally:
        gc.set_threshold(*before)


def skip_collection_at_exit() -> None:
    """Skip the final garbage collection, which takes a second. Exit handlers still run, and files are flushed."""
    gc.freeze()
    if sys.stderr:
        atexit.register(_hide_native_stderr)


def _hide_native_stderr() -> None:
    """Silence Triton's C++ bindings, which report uncollected objects as leaks. Python's stderr still works."""
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def scripts_folder() -> Path:
    """Return the folder of train.py: inside the package in a wheel, and next to the package in a checkout."""
    package = Path(__file__).parent.parent
    return package / "scripts" if (package / "scripts").is_dir() else package.parent


def import_file(name: str, file: Path) -> ModuleType:
    """Import a Python file under the given module name."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # Dataclasses and torch.compile look a module up by its name.
    spec.loader.exec_module(module)
    return module


@functools.cache
def import_scripts() -> dict[str, ModuleType]:
    """Import the three scripts under private names, so that they cannot clash with a caller's `train` or `utils`.

    They have their short names only while they import each other.
    """
    caller_modules = {name: sys.modules.pop(name) for name in SCRIPT_NAMES if name in sys.modules}
    try:
        for name in SCRIPT_NAMES:
            sys.modules[name] = import_file(f"imtrain_script_{name}", scripts_folder() / f"{name}.py")
        return {name: sys.modules[name] for name in SCRIPT_NAMES}
    finally:
        for name in SCRIPT_NAMES:
            sys.modules.pop(name, None)
        sys.modules.update(caller_modules)
