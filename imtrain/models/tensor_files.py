"""Read a torch or safetensors file without running any code from it."""

import io
import os
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch.serialization import MAGIC_NUMBER, StorageType, get_unsafe_globals_in_checkpoint, safe_globals

from imtrain.system.errors import UserError, first_line, join_first_few
from imtrain.system.files import Retrier, is_transient

ZIP_MAGIC = b"PK\x03\x04"
ZIP_FOLDER_ATTRIBUTE = 0x10
NEWER_PICKLE_HEADERS = (pickle.PROTO + b"\x04", pickle.PROTO + b"\x05")  # weights_only supports protocols 2 and 3.
STORAGE_HEADER_BYTES = 8
RESAVE_ADVICE = "If you trust the file, load it yourself and save only its state dict."


class DamagedFileError(UserError):
    """The file is readable, but truncated or corrupt."""


class TensorFile(NamedTuple):
    """The content of a torch or safetensors file."""

    content: dict[str, Any]
    metadata: dict[str, str]
    objects: tuple[str, ...] = ()
    """The classes and functions that the file refers to. They were replaced by stubs, and never imported or called."""


def read_tensor_file(path: Path | str) -> TensorFile:
    """Read a file onto the CPU. A top-level list or tuple becomes a dict with its indices as keys."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"there is no file {path}. Check the path.") from error
    except OSError:
        pass  # The read below retries, and reports the cause.
    try:
        file = Retrier().retry(lambda: _read(Path(path)), path)
    except UserError:
        raise
    except Exception as error:  # A corrupt zip or pickle can raise almost any exception type.
        if is_transient(error) or isinstance(error, PermissionError | IsADirectoryError):
            raise UserError(f"cannot read {path}: {first_line(error)}. Check the file and its disk.") from error
        reason = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error).split('. ')[0]})"
        raise DamagedFileError(
            f"{path} is truncated, damaged or not a weights file{reason}. Use another copy."
        ) from error
    if isinstance(file.content, list | tuple):
        return file._replace(content={str(index): item for index, item in enumerate(file.content)})
    if not isinstance(file.content, dict):
        raise UserError(f"{path} contains a {type(file.content).__name__}. Pass a state dict or a checkpoint.")
    return file


def unsafe_object_error(path: Path | str, name: str) -> UserError:
    """Return the error for a file that cannot be used without unpickling the named object."""
    return UserError(f"{path} contains a Python object ({name}), and loading it could run code. {RESAVE_ADVICE}")


def _unsupported(path: Path, feature: str) -> UserError:
    return UserError(f"{path} contains {feature}, which torch cannot read safely. {RESAVE_ADVICE}")


def _read(path: Path) -> TensorFile:
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            return TensorFile({name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {})
    data = path.read_bytes()  # Reading everything first keeps I/O errors from being mistaken for corruption.
    if data.startswith(ZIP_MAGIC):
        _check_zip(data, path)
    elif data.startswith(NEWER_PICKLE_HEADERS):
        raise _unsupported(path, "a pickle of protocol 4 or later")
    elif data.startswith(pickle.PROTO) and MAGIC_NUMBER.to_bytes(10, "little") in data[:32]:
        data = _legacy_to_zip(data, path)
    else:
        raise ValueError("it was not written by torch.save")
    return _load_with_stubs(data, path)


def _check_zip(data: bytes, path: Path) -> None:
    """Verify the checksums, which torch.save writes but torch.load ignores."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if any(entry.filename.endswith("/constants.pkl") for entry in entries):
            raise unsafe_object_error(path, "a TorchScript program")
        has_checksums = any(entry.CRC for entry in entries)  # torch can be told not to write them.
        # torch treats an entry that is flagged as a folder as empty, and leaves its tensor uninitialised.
        has_folder_flag = any(entry.external_attr & ZIP_FOLDER_ATTRIBUTE and entry.file_size for entry in entries)
        if has_folder_flag or (has_checksums and archive.testzip()):
            raise ValueError("a checksum is wrong")


# Stubs for the objects that other tools save beside the weights


def _load_with_stubs(data: bytes, path: Path) -> TensorFile:
    """Load with weights_only, mapping every class and function that torch does not allow to a harmless stub."""
    try:
        objects = sorted(get_unsafe_globals_in_checkpoint(io.BytesIO(data)))  # This only parses the pickle.
    except pickle.UnpicklingError as error:
        raise _unsupported(path, "a pickle feature such as protocol 4") from error
    try:
        with safe_globals([(_stub_for(name), name) for name in objects]):
            content = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if objects:  # A stub does not fit, or torch blocks the module outright, as it does with `os`.
            raise unsafe_object_error(path, join_first_few(objects)) from error
        raise
    return TensorFile(content, {}, tuple(objects))


def _stub_for(name: str) -> type:
    """Choose a stub by how the object is pickled: torch restores attributes and items only for certain types."""
    if name.startswith(("numpy", "functools")):
        return _EmptyStub
    return _ListStub if name.endswith("deque") else _DictStub


class _EmptyStub:
    """Replaces an object whose state is a tuple, such as a NumPy value, and discards that state."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _ListStub:
    """Replaces a deque with a list."""

    def __new__(cls, *args: Any) -> Any:
        return []


class _DictStub:
    """Replaces any other object with an OrderedDict, which keeps its attributes and items, and so its tensors."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


# The format of torch 1.5 and earlier


class _Instruction(NamedTuple):
    name: str
    value: Any
    position: int


def _parse_pickle(stream: io.BytesIO) -> list[_Instruction]:
    """Disassemble the next pickle without running it. Memo lookups are resolved to their values."""
    instructions: list[_Instruction] = []
    memo = {}
    for opcode, argument, position in pickletools.genops(stream):
        if opcode.name.endswith("PUT"):
            memo[argument] = instructions[-1].value
        else:
            value = memo[argument] if opcode.name.endswith("GET") else argument
            instructions.append(_Instruction(opcode.name, value, position or 0))
    return instructions


def _legacy_to_zip(data: bytes, path: Path) -> bytes:
    """Convert the legacy format, which many published weights use, to the zip format, which torch can read safely.

    A legacy file consists of five pickles (a magic number, a version, system information, the content and the storage
    keys), followed by the length and the bytes of each storage.
    """
    stream = io.BytesIO(data)
    *_, content, keys = (_parse_pickle(stream) for _ in range(5))

    pieces, start, storage_bytes = [], content[0].position, {}
    for end in (index for index, instruction in enumerate(content) if instruction.name == "BINPERSID"):
        # A storage reference is a tuple. The zip format uses the same tuple without its last item.
        storage_class, key, _device, length, view, _tuple = content[max(0, end - 6) : end]
        if view.name != "NONE":
            raise _unsupported(path, "a pickled module or a view of a storage")
        storage_bytes[key.value] = length.value * StorageType(storage_class.value.split()[-1]).dtype.itemsize
        pieces.append(data[start : view.position])
        start = view.position + 1
    pieces.append(data[start : keys[0].position])

    converted = io.BytesIO()
    with zipfile.ZipFile(converted, "w") as archive:
        archive.writestr("archive/data.pkl", b"".join(pieces))
        archive.writestr("archive/version", "3\n")
        for key in (instruction for instruction in keys if isinstance(instruction.value, str)):
            size = STORAGE_HEADER_BYTES + storage_bytes[key.value]
            if len(storage := stream.read(size)) < size:
                raise EOFError("it ends in the middle of a tensor")
            archive.writestr(f"archive/data/{key.value}", storage[STORAGE_HEADER_BYTES:])
    return converted.getvalue()
