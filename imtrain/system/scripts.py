"""Find train.py, global_utils.py and utils.py, and import them into a program that has its own `train` or `utils`."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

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
