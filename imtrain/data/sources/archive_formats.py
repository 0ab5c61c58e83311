"""Go through one archive: a zip, a tar, or an image set of Hugging Face in Parquet or Arrow."""

import bz2
import gzip
import itertools
import json
import lzma
import os
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from imtrain.data.sources.columns import is_label_header
from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.tables import Cell, as_cell, header_word
from imtrain.data.sources.trees import is_hidden, is_image_name
from imtrain.system.errors import UserError, some_of

DECOMPRESSORS: dict[str, Any] = {".gz": gzip, ".tgz": gzip, ".bz2": bz2, ".xz": lzma}
COLUMNAR = (".parquet", ".arrow")
DAMAGE = (OSError, EOFError, ValueError, struct.error, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
ZIP_NAME_LENGTHS, ZIP_HEADER_BYTES = 26, 30  # Offsets in a member's local header.
ZIP_ENCRYPTED, ZIP_UTF_8 = 0x1, 0x800
ROWS_AT_ONCE, MAX_FIELD_BYTES = 64, 2**20


class Place(NamedTuple):
    offset: int
    size: int
    checksum: int = -1
    is_deflated: bool = False


class Member(NamedTuple):
    name: str
    image: Place | bytes
    """Bytes where it cannot be read in place."""
    fields: dict[str, Cell]
    """What a shard says about the image."""


def needs_converting(file: Path) -> bool:
    return file.suffix.lower() in (*DECOMPRESSORS, *COLUMNAR)


def _visible(name: str) -> str | None:
    name = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    return None if any(map(is_hidden, name.split("/"))) else name


def _zip_members(stream: IO[bytes], file: Path) -> Iterator[Member]:
    for entry in zipfile.ZipFile(stream).infolist():
        # Linux and macOS write UTF-8 names without saying so.
        written = entry.filename if entry.flag_bits & ZIP_UTF_8 else os.fsdecode(entry.filename.encode("cp437"))
        if not entry.is_dir() and (name := _visible(written)) and is_image_name(name):
            if entry.flag_bits & ZIP_ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UserError(f"{file} has a password, or an unusual kind of compression. Unpack it.")
            stream.seek(entry.header_offset + ZIP_NAME_LENGTHS)
            offset = entry.header_offset + ZIP_HEADER_BYTES + sum(struct.unpack("<HH", stream.read(4)))
            yield Member(name, Place(offset, entry.compress_size, entry.CRC, bool(entry.compress_type)), {})


def _tar_files(stream: IO[bytes], file: Path, reads_fields: bool) -> Iterator[tuple[str, Place | bytes]]:
    """Each image, and with `reads_fields` the content of each small file that is none."""
    codec = DECOMPRESSORS.get(file.suffix.lower())
    plain = codec.open(stream) if codec else stream
    archive: Any = tarfile.open(fileobj=plain, mode="r:")
    while entry := archive.next():
        archive.members.clear()  # It would keep every header.
        if entry.isdir() or (name := _visible(entry.name)) is None:
            continue
        if is_image_name(name) and not codec:
            yield name, Place(entry.offset_data, entry.size)  # A link has no size, and so is an empty file.
        elif is_image_name(name) or (reads_fields and entry.size < MAX_FIELD_BYTES):
            yield name, archive.extractfile(entry).read() if entry.isfile() else b""
    # tarfile takes a cut or a damaged header for the end, after which there should be a second block of zeros.
    if plain.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it has no proper end")


def _sample_key(name: str) -> tuple[str, str]:
    """WebDataset's: all up to the first dot of the file's own name, and the rest."""
    folder, slash, own = name.rpartition("/")
    key, _, extension = own.partition(".")
    return folder + slash + key, extension


class _Sample(NamedTuple):
    key: str
    images: dict[str, tuple[str, Place | bytes]]
    """Each one's name and content, by its extension."""
    fields: dict[str, Cell]


def _samples(stream: IO[bytes], file: Path) -> Iterator[_Sample]:
    for key, parts in itertools.groupby(_tar_files(stream, file, True), lambda each: _sample_key(each[0])[0]):
        sample = _Sample(key, {}, {})
        for name, content in parts:
            extension = _sample_key(name)[1]
            if is_image_name(name) or not isinstance(content, bytes):
                sample.images[extension] = name, content
            elif extension.endswith("json") and content.lstrip().startswith(b"{"):
                sample.fields.update({field: as_cell(value) for field, value in json.loads(content).items()})
            else:
                sample.fields[extension] = content.decode(errors="replace").strip()
        if sample.images:
            yield sample


def first_fields(stream: IO[bytes], file: Path) -> dict[str, Cell]:
    """What a tar says about its first image."""
    return next((sample.fields for sample in _samples(stream, file)), {})


def _shard_members(stream: IO[bytes], file: Path, flags: SourceFlags) -> Iterator[Member]:
    for key, images, fields in _samples(stream, file):
        chosen = [images[extension] for extension in images if flags.image_column in (None, extension)]
        if len(chosen) != 1:
            raise UserError(f"{key} in {file} has the images {some_of(list(images))}. Name one with --image_column.")
        yield Member(*chosen[0], fields)


class Columnar(NamedTuple):
    schema: Any
    batches: Callable[[], Iterator[Any]]

    @classmethod
    def of(cls, stream: IO[bytes], file: Path) -> "Columnar":
        import pyarrow.ipc
        import pyarrow.parquet

        if file.suffix.lower() == ".arrow":
            reader = pyarrow.ipc.open_stream(stream)
            return cls(reader.schema, lambda: iter(reader))
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        return cls(table.schema_arrow, lambda: table.iter_batches(ROWS_AT_ONCE, use_threads=False))

    @property
    def image_columns(self) -> list[str]:
        kinds = {field.name: str(field.type) for field in self.schema}
        return [name for name, kind in kinds.items() if kind.endswith("binary") or kind.startswith("struct<bytes:")]

    @property
    def class_names(self) -> dict[str, list[str]]:
        """Of each column that is a ClassLabel, or a list of them."""
        about = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        found = {}
        for name, feature in about.get("info", {}).get("features", {}).items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel" and inner.get("names"):
                found[name] = inner["names"]
        return found


def _columnar_members(stream: IO[bytes], file: Path, flags: SourceFlags) -> Iterator[Member]:
    table = Columnar.of(stream, file)
    images, class_names = table.image_columns, table.class_names
    chosen = [name for name in images if flags.image_column in (None, name, str(table.schema.names.index(name) + 1))]
    if len(chosen) != 1:
        raise UserError(f"{file} has images in the columns {', '.join(images)}. Name one with --image_column.")

    def cell(column: str, value: Any) -> Cell:
        if column not in class_names or value is None:
            return "" if column in images else as_cell(value)
        return tuple(class_names[column][n] for n in (value if isinstance(value, list) else [value]) if n >= 0)

    for number, row in enumerate(row for batch in table.batches() for row in batch.to_pylist()):
        image = row[chosen[0]] if isinstance(row[chosen[0]], dict) else {"bytes": row[chosen[0]]}
        if image["bytes"] is None and image.get("path"):
            raise UserError(f"{file} holds only the paths of its images. Save it with them, or give a --train_list.")
        name = f"{number:08d}" + (f"-{posixpath.basename(image['path'])}" if image.get("path") else "")
        fields = {column: cell(column, value) for column, value in row.items()}
        # A column of class names is the label, whatever it is called.
        if class_names and not flags.label_column and not any(is_label_header(header_word(n)) for n in class_names):
            asked = (*class_names, flags.split_column, flags.group_column, "split")
            fields = {column: value for column, value in fields.items() if column in asked}
        yield Member(name, image["bytes"] or b"", fields)


def members(stream: IO[bytes], file: Path, flags: SourceFlags, is_shard: bool) -> Iterator[Member]:
    """In a shard, each image has its label with it. Any other archive is a folder of files."""
    if file.suffix.lower() == ".zip":
        return _zip_members(stream, file)
    if file.suffix.lower() in COLUMNAR:
        return _columnar_members(stream, file, flags)
    if is_shard:
        return _shard_members(stream, file, flags)
    return (Member(name, image, {}) for name, image in _tar_files(stream, file, reads_fields=False))
