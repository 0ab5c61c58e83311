"""Load a model from a user's Python file, given as `file.py:Name`."""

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

LOCAL_DIR = "timm:local-dir:"  # Like a model file, this kind of --arch contains a path.


def is_model_file(reference: str) -> bool:
    return reference.endswith(".py") or ".py:" in reference


def split_reference(reference: str) -> tuple[Path, str]:
    """Split `file.py:Name` into the absolute path and the name. The name is empty for a bare `file.py`."""
    file, name = (reference, "") if reference.endswith(".py") else reference.rsplit(":", 1)
    return Path(file).expanduser().absolute(), name


def _import_folders(file: Path) -> list[str]:
    """Return the file's import roots: the folder above its top-level package, if it has one, and its own folder."""
    root = next(itertools.dropwhile(lambda folder: (folder / "__init__.py").exists(), file.parents), file.parent)
    return list(dict.fromkeys([str(root), str(file.parent)]))


class _UserModuleFinder:
    """An import hook that resolves `utils` or `train` to a model file's modules rather than to imtrain's scripts."""

    def __init__(self) -> None:
        self.folders: list[str] = []
        self.previous_folders: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, self.folders) if name in SCRIPT_NAMES else None

    def activate(self, folders: list[str]) -> None:
        self.previous_folders.update(set(self.folders) - {sys.path[0]})  # sys.path[0] belongs to the main program.
        self.folders = folders
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)


_FINDER = _UserModuleFinder()


def _folder_of(module: ModuleType) -> str:
    """Return the folder from which a top-level module or package was imported."""
    return os.path.dirname(next(iter(getattr(module, "__path__", [])), None) or getattr(module, "__file__", None) or "")


def _unload_shadowing_modules(folders: list[str]) -> dict[str, ModuleType]:
    """Unload modules that shadow those in `folders`: imtrain's scripts, and modules of other model files.

    If the calling program has its own `utils` or `train`, those are unloaded too, and returned for restoring.
    """
    caller_modules: dict[str, ModuleType] = {}
    names = {entry.removesuffix(".py") for folder in folders for entry in os.listdir(folder)}
    for name in names & sys.modules.keys():
        module, folder = sys.modules[name], _folder_of(sys.modules[name])
        is_from_model_file = folder in _FINDER.previous_folders
        if folder in folders or not (name in SCRIPT_NAMES or is_from_model_file):
            continue
        unloaded = {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] == name}
        if folder == str(scripts_folder()):
            module.__name__ = f"imtrain_script_{name}"  # torch.compile looks a function's module up by its name.
            sys.modules[module.__name__] = module
        elif not is_from_model_file:
            caller_modules |= unloaded
    return caller_modules


@contextlib.contextmanager
def local_imports(file: Path) -> Iterator[None]:
    """Let a model file import the modules next to it, including a `utils` that is not imtrain's."""
    folders = _import_folders(file)
    _FINDER.activate(folders)
    caller_modules = _unload_shadowing_modules(folders)
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)
        sys.path += [folder for folder in folders if folder not in sys.path]  # The file may import lazily.
        sys.modules.update(caller_modules)


def _import(file: Path) -> ModuleType:
    """Import a file as part of its package. Otherwise its folder acts as one, so that relative imports still work."""
    root = Path(_import_folders(file)[0])
    if root != file.parent:
        name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        found = importlib.util.find_spec(name.partition(".")[0])
        if found and found.origin and Path(found.origin).is_relative_to(root):  # No other package shadows it.
            return importlib.import_module(name)
    spec = importlib.machinery.ModuleSpec(f"imtrain_user_{zlib.crc32(os.fsencode(file.parent))}", None, is_package=True)
    spec.submodule_search_locations = [str(file.parent)]
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return import_file(f"{spec.name}.{file.stem.replace('.', '_')}", file)


def load_py_module_from_path(reference: str) -> Any:
    """Import `file.py` and return the module, or for `file.py:Name` return that attribute of it."""
    file, name = split_reference(reference)
    if not file.is_file():
        raise UserError(f"there is no Python file {file}. Check the path.")
    with local_imports(file):
        module = _import(file)
    if name and not hasattr(module, name):
        raise UserError(f"{file} defines no {name}. Put the name of a class or function after the colon.")
    return getattr(module, name) if name else module
