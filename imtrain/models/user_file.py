"""Load a model from a user's Python file, which is named as `file.py:Name`."""

import contextlib
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from imtrain.system.errors import UserError
from imtrain.system.startup import SCRIPT_NAMES, import_file, scripts_folder

LOCAL_DIR = "timm:local-dir:"  # The other kind of architecture that holds a path.


def names_python_file(reference: str) -> bool:
    return reference.endswith(".py") or ".py:" in reference


def split_reference(reference: str) -> tuple[Path, str]:
    """`file.py:Name` as (file, name). The name is empty for a bare `file.py`."""
    file, name = (reference, "") if reference.endswith(".py") else reference.rsplit(":", 1)
    return Path(file).expanduser().absolute(), name


def _import_folders(file: Path) -> list[str]:
    """Where the file's imports start: above its package, if it is part of one, and beside it."""
    above = next(itertools.dropwhile(lambda folder: (folder / "__init__.py").exists(), file.parents), file.parent)
    return list(dict.fromkeys([str(above), str(file.parent)]))


class _UsersModules:
    """Finds a model file's own `utils` or `train` ahead of the scripts of those names, whenever it is imported."""

    def __init__(self) -> None:
        self.folders: list[str] = []
        self.earlier_folders: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, self.folders) if name in SCRIPT_NAMES else None

    def turn_to(self, folders: list[str]) -> None:
        self.earlier_folders.update(set(self.folders) - {sys.path[0]})  # That one is the running program's.
        self.folders = folders
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)


_USERS_MODULES = _UsersModules()


def _folder_of(module: ModuleType) -> str:
    """From which a top-level module or package was imported."""
    return os.path.dirname(next(iter(getattr(module, "__path__", [])), None) or getattr(module, "__file__", None) or "")


def _set_namesakes_aside(folders: list[str]) -> dict[str, ModuleType]:
    """Unload the scripts and other model files' modules that hide this file's. Returns a program's, to be put back."""
    programs_own: dict[str, ModuleType] = {}
    names = {entry.removesuffix(".py") for folder in folders for entry in os.listdir(folder)}
    for name in names & sys.modules.keys():
        module, folder = sys.modules[name], _folder_of(sys.modules[name])
        is_from_model_file = folder in _USERS_MODULES.earlier_folders
        if folder in folders or not (name in SCRIPT_NAMES or is_from_model_file):
            continue
        unloaded = {each: sys.modules.pop(each) for each in list(sys.modules) if each.partition(".")[0] == name}
        if folder == str(scripts_folder()):
            module.__name__ = f"imtrain_script_{name}"  # torch.compile looks a function's module up by its name.
            sys.modules[module.__name__] = module
        elif not is_from_model_file:
            programs_own |= unloaded
    return programs_own


@contextlib.contextmanager
def imports_beside(file: Path) -> Iterator[None]:
    """Let `import x` find the file's own modules, also a `utils` that is not this project's."""
    folders = _import_folders(file)
    _USERS_MODULES.turn_to(folders)
    programs_own = _set_namesakes_aside(folders)
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)
        sys.path += [folder for folder in folders if folder not in sys.path]  # For imports inside its functions.
        sys.modules.update(programs_own)


def _import(file: Path) -> ModuleType:
    """As part of its package. Without one its folder stands in, so that `from .layers import x` works there too."""
    top = Path(_import_folders(file)[0])
    if top != file.parent:
        name = ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
        found = importlib.util.find_spec(name.partition(".")[0])
        if found and found.origin and Path(found.origin).is_relative_to(top):  # No other package has that name.
            return importlib.import_module(name)
    spec = importlib.machinery.ModuleSpec(f"imtrain_user_{zlib.crc32(os.fsencode(file.parent))}", None, is_package=True)
    spec.submodule_search_locations = [str(file.parent)]
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return import_file(f"{spec.name}.{file.stem.replace('.', '_')}", file)


def load_py_module_from_path(reference: str) -> Any:
    """`file.py` gives the module, `file.py:Name` that attribute."""
    file, name = split_reference(reference)
    if not file.is_file():
        raise UserError(f"there is no Python file {file}. Check the path.")
    with imports_beside(file):
        module = _import(file)
    if name and not hasattr(module, name):
        raise UserError(f"{file} defines no {name}. Give the name of its class or function after the colon.")
    return getattr(module, name) if name else module
