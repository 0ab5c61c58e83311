"""Read a torch or safetensors file without running any code in it."""

import io
import os
import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch.serialization import MAGIC_NUMBER, StorageType

from imtrain.system.errors import UserError, first_line
from imtrain.system.files import Retrier, may_pass

# Convert a file in the format of torch 1.5 and earlier to the zip format, which is all that torch now reads safely.
#
# Many published weights have that format. It is five pickles (a magic number, a version, facts about the system, the
# content, and the keys of its storages), and then each storage after its length. The pickles are parsed, and never run.


LENGTH_BYTES = 8


class _Instruction(NamedTuple):
    name: str
    value: Any
    position: int


def is_legacy_format(data: bytes) -> bool:
    return data.startswith(pickle.PROTO) and MAGIC_NUMBER.to_bytes(10, "little") in data[:32]


def _parse_pickle(stream: io.BytesIO) -> list[_Instruction]:
    """The instructions of the next pickle. One that repeats an earlier value is given that value."""
    instructions: list[_Instruction] = []
    memo = {}
    for opcode, argument, position in pickletools.genops(stream):
        if opcode.name.endswith("PUT"):
            memo[argument] = instructions[-1].value
        else:
            value = memo[argument] if opcode.name.endswith("GET") else argument
            instructions.append(_Instruction(opcode.name, value, position or 0))
    return instructions


def to_zip_format(data: bytes) -> bytes:
    """Raises NotImplementedError for a file that is whole, and holds more than plain tensors and containers."""
    if data[1] > 3:
        raise NotImplementedError(f"pickle protocol {data[1]}")
    stream = io.BytesIO(data)
    *_, content, keys = (_parse_pickle(stream) for _ in range(5))

    pieces, start, storage_bytes = [], content[0].position, {}
    for end in (number for number, instruction in enumerate(content) if instruction.name == "BINPERSID"):
        # A reference to a storage is a tuple. The zip format has the same one without the last item.
        storage_class, key, _device, length, view, _tuple = content[max(0, end - 6) : end]
        if view.name != "NONE":
            raise NotImplementedError("a whole module or a view of a storage")
        storage_bytes[key.value] = length.value * StorageType(storage_class.value.split()[-1]).dtype.itemsize
        pieces.append(data[start : view.position])
        start = view.position + 1
    pieces.append(data[start : keys[0].position])

    converted = io.BytesIO()
    with zipfile.ZipFile(converted, "w") as archive:
        archive.writestr("archive/data.pkl", b"".join(pieces))
        archive.writestr("archive/version", "3\n")
        for key in (instruction for instruction in keys if isinstance(instruction.value, str)):
            storage = stream.read(LENGTH_BYTES + storage_bytes[key.value])
            if len(storage) < LENGTH_BYTES + storage_bytes[key.value]:
                raise EOFError("it ends in the middle of a tensor")
            archive.writestr(f"archive/data/{key.value}", storage[LENGTH_BYTES:])
    return converted.getvalue()


# Read a torch or safetensors file, without running anything in it.


ZIP_MAGIC = b"PK\x03\x04"
FOLDER_ATTRIBUTE = 0x10
MAX_OBJECTS = 100
SAVE_IT_ANEW = "Where you trust it, load it yourself and save only its state dict."


class DamagedFileError(UserError):
    """The file could be read, and is not whole."""


class TensorFile(NamedTuple):
    content: dict[str, Any]
    metadata: dict[str, str]
    objects: tuple[str, ...] = ()
    """The classes and functions that the file names. None of them was imported or called."""


class _Ignored:
    """Stands in for an object whose state is a tuple, such as a NumPy value."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Attributes:
    """Stands in for any other object. An OrderedDict takes its attributes and items, so the tensors in it are kept."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _check_archive(data: bytes, path: Path) -> None:
    """torch writes a checksum for each part of its zip, and does not look at them when it reads."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        has_sums = any(part.CRC for part in archive.infolist())  # Writing them can be turned off.
        # torch would take a part that is marked as a folder for empty, and leave its tensor unfilled.
        is_marked = any(part.external_attr & FOLDER_ATTRIBUTE and part.file_size for part in archive.infolist())
        if any(part.filename.endswith("/constants.pkl") for part in archive.infolist()):
            raise holds_code(path, "a TorchScript program")
        if is_marked or (has_sums and archive.testzip()):
            raise ValueError("a checksum is wrong")


class _Items:
    def __new__(cls, *arguments: Any) -> Any:
        return []


def _stand_in(name: str) -> tuple[Any, str]:
    """torch's reader gives state, items and list items only to some types. Its errors omit `builtins.`."""
    kind = _Ignored if name.startswith(("numpy", "functools")) else _Items if name.endswith("deque") else _Attributes
    return kind, name if "." in name else f"builtins.{name}"


def holds_code(path: Path | str, name: str) -> UserError:
    return UserError(f"{path} holds a Python object ({name}), and loading it could run code. {SAVE_IT_ANEW}")


def _cannot_read_safely(path: Path, feature: str) -> UserError:
    return UserError(f"{path} has {feature}, which torch cannot read safely. {SAVE_IT_ANEW}")


def _unpickle(data: bytes, path: Path) -> TensorFile:
    """torch's safe reader names the first object that it does not know. It is given a stand-in, and tries again."""
    objects: list[str] = []
    while True:
        try:
            with torch.serialization.safe_globals(list(map(_stand_in, objects))):
                return TensorFile(torch.load(io.BytesIO(data), "cpu", weights_only=True), {}, tuple(objects))
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL (\S+)", str(error))
            if needed and needed[1] not in objects and len(objects) < MAX_OBJECTS:
                objects.append(needed[1])
            elif "Unsupported operand 149" in str(error):
                raise _cannot_read_safely(path, "pickle protocol 4 or later") from error
            elif needed or objects:
                raise holds_code(path, needed[1] if needed else objects[-1]) from error
            else:
                raise


def _read(path: Path) -> TensorFile:
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            return TensorFile({name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {})
    data = path.read_bytes()  # All at once, so that a failure to read is never taken for damage.
    if data.startswith(ZIP_MAGIC):
        _check_archive(data, path)
    elif is_legacy_format(data):
        try:
            data = to_zip_format(data)
        except NotImplementedError as error:
            raise _cannot_read_safely(path, str(error)) from error
    return _unpickle(data, path)


def read_tensor_file(path: Path | str) -> TensorFile:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"there is no file {path}. Check the path.") from error
    except OSError:
        pass  # Reading tries again, and names the cause.
    try:
        file = Retrier().retry(lambda: _read(Path(path)), path)
    except UserError:
        raise
    except Exception as error:  # A damaged zip or pickle raises almost any kind.
        if may_pass(error) or isinstance(error, PermissionError | IsADirectoryError):
            raise UserError(f"cannot read {path}: {first_line(error)}. Check the file and its disk.") from error
        reason = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error).split('. ')[0]})"
        raise DamagedFileError(
            f"{path} is cut off, damaged or no file of weights{reason}. Use another copy."
        ) from error
    if isinstance(file.content, list | tuple):
        return file._replace(content={str(place): part for place, part in enumerate(file.content)})
    if not isinstance(file.content, dict):
        raise UserError(f"{path} holds a {type(file.content).__name__}. Give a state dict or a checkpoint.")
    return file
