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

# Python's garbage collector makes importing torch and timm a third slower, and adds a second to the exit.


def collect_rarely() -> None:
    """For a command, before its imports."""
    gc.set_threshold(100_000)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a user's program, which gets its setting back."""
    before = gc.get_threshold()
    collect_rarely()
    try:
        yield
    finally:
        gc.set_threshold(*before)


def skip_collection_at_exit() -> None:
    """For a command that has succeeded. Exit handlers still run, and open files are still flushed."""
    gc.freeze()
    if sys.stderr:
        atexit.register(_hide_native_stderr)


def _hide_native_stderr() -> None:
    """Triton's C++ bindings would list their uncollected objects as leaks. Python's own messages still show."""
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


# Find train.py, global_utils.py and utils.py, and import them into a program that has its own `train` or `utils`.


SCRIPT_NAMES = ("global_utils", "utils", "train")  # Each imports only those before it.


def scripts_folder() -> Path:
    """A wheel carries the scripts inside the package. In a checkout they stand beside it."""
    package = Path(__file__).parent.parent
    return package / "scripts" if (package / "scripts").is_dir() else package.parent


def import_file(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # Dataclasses and torch.compile look a module up by its name.
    spec.loader.exec_module(module)
    return module


@functools.cache
def import_scripts() -> dict[str, ModuleType]:
    """Under names of their own. The short names are theirs only while they import each other."""
    programs_own = {name: sys.modules.pop(name) for name in SCRIPT_NAMES if name in sys.modules}
    try:
        for name in SCRIPT_NAMES:
            sys.modules[name] = import_file(f"imtrain_script_{name}", scripts_folder() / f"{name}.py")
        return {name: sys.modules[name] for name in SCRIPT_NAMES}
    finally:
        for name in SCRIPT_NAMES:
            sys.modules.pop(name, None)
        sys.modules.update(programs_own)
