"""Load a model from a user's Python file, which is named as `file.py:Name`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imtrain.system.errors import UserError
from imtrain.system.scripts import SCRIPT_NAMES, import_file


def names_python_file(reference: str) -> bool:
    return reference.endswith(".py") or ".py:" in reference


def split_reference(reference: str) -> tuple[Path, str]:
    """`file.py:Name` as (file, name). The name is empty for a bare `file.py`."""
    file, name = (reference, "") if reference.endswith(".py") else reference.rsplit(":", 1)
    return Path(file).expanduser().absolute(), name


@contextlib.contextmanager
def imports_beside(file: Path) -> Iterator[None]:
    """Let `import x` find the modules beside `file`, also a `utils` that is not this project's."""
    folder = file.parent
    is_foreign = str(folder) not in sys.path[:1]  # The file does not stand beside the running script.
    theirs = [name for name in SCRIPT_NAMES if (folder / f"{name}.py").exists() or (folder / name).is_dir()]
    hidden = {name: sys.modules.pop(name) for name in theirs if is_foreign and name in sys.modules}
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # For imports inside the file's functions.
        sys.modules.update(hidden)


def load_py_module_from_path(reference: str) -> Any:
    """`file.py` gives the module, `file.py:Name` that attribute."""
    file, name = split_reference(reference)
    if not file.is_file():
        raise UserError(f"there is no Python file {file}. Check the path.")
    with imports_beside(file):
        module = import_file(f"imtrain_user_{file.stem}", file)
    if name and not hasattr(module, name):
        raise UserError(f"{file} defines no {name}. Give the name of its class or function after the colon.")
    return getattr(module, name) if name else module
