"""Convert a file in the format of torch 1.5 and earlier to the zip format, which is all that torch now reads safely.

Many published weights have that format. It is five pickles (a magic number, a version, facts about the system, the
content, and the keys of its storages), and then each storage after its length. The pickles are parsed, and never run.
"""

import io
import pickle
import pickletools
import zipfile
from typing import Any, NamedTuple

from torch.serialization import MAGIC_NUMBER, StorageType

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
