"""Read images from zips, tars, and Hugging Face's Parquet and Arrow files."""

import array
import bisect
import bz2
import contextlib
import dataclasses
import errno
import gzip
import itertools
import json
import logging
import lzma
import os
import posixpath
import shutil
import struct
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from imtrain.config.options import Options
from imtrain.data.decode import UnreadableImageError
from imtrain.data.readers import index
from imtrain.data.readers.folders import Content, Tree, is_hidden, is_image_name
from imtrain.data.readers.index import Indexed, Listing, cached, split_from_index
from imtrain.data.readers.labels import SPLIT_HEADER, SPLIT_SWITCH_HEADER, is_label_header
from imtrain.data.readers.pack import SHARD_SUFFIX, Records
from imtrain.data.readers.split import (
    Names,
    Split,
    table_settings,
)
from imtrain.data.readers.tables import Cell, as_cell, header_word
from imtrain.data.workers import map_in_workers, run_apart
from imtrain.system.errors import UserError, first_line, some_of
from imtrain.system.files import atomic_write, cache_dir

log = logging.getLogger("imtrain")


# Go through one archive: a zip, a tar, or an image set of Hugging Face in Parquet or Arrow.


DECOMPRESSORS: dict[str, Any] = {".gz": gzip, ".tgz": gzip, ".bz2": bz2, ".xz": lzma}
COLUMNAR = (".parquet", ".arrow")
DAMAGE = (OSError, EOFError, ValueError, struct.error, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
ZIP_NAME_LENGTHS, ZIP_HEADER_BYTES = 26, 30  # Offsets in a member's local header.
ZIP_ENCRYPTED, ZIP_UTF_8 = 0x1, 0x800
ROWS_AT_ONCE, MAX_FIELD_BYTES = 64, 2**20


class ByteRange(NamedTuple):
    offset: int
    size: int
    checksum: int = -1
    is_deflated: bool = False


class Member(NamedTuple):
    name: str
    image: ByteRange | bytes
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
            yield Member(name, ByteRange(offset, entry.compress_size, entry.CRC, bool(entry.compress_type)), {})


def _tar_files(stream: IO[bytes], file: Path, reads_fields: bool) -> Iterator[tuple[str, ByteRange | bytes]]:
    """Each image, and with `reads_fields` the content of each small file that is none."""
    codec = DECOMPRESSORS.get(file.suffix.lower())
    plain = codec.open(stream) if codec else stream
    archive: Any = tarfile.open(fileobj=plain, mode="r:")
    while entry := archive.next():
        archive.members.clear()  # It would keep every header.
        if entry.isdir() or (name := _visible(entry.name)) is None:
            continue
        if is_image_name(name) and not codec:
            yield name, ByteRange(entry.offset_data, entry.size)  # A link has no size, and so is an empty file.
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
    images: dict[str, tuple[str, ByteRange | bytes]]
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


def _shard_members(stream: IO[bytes], file: Path, opt: Options) -> Iterator[Member]:
    for key, images, fields in _samples(stream, file):
        chosen = [images[extension] for extension in images if opt.image_column in (None, extension)]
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


def _columnar_members(stream: IO[bytes], file: Path, opt: Options) -> Iterator[Member]:
    table = Columnar.of(stream, file)
    images, class_names = table.image_columns, table.class_names
    chosen = [name for name in images if opt.image_column in (None, name, str(table.schema.names.index(name) + 1))]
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
        if class_names and not opt.label_column and not any(is_label_header(header_word(n)) for n in class_names):
            asked = (*class_names, opt.split_column, opt.group_column, "split")
            fields = {column: value for column, value in fields.items() if column in asked}
        yield Member(name, image["bytes"] or b"", fields)


def members(stream: IO[bytes], file: Path, opt: Options, is_shard: bool) -> Iterator[Member]:
    """In a shard, each image has its label with it. Any other archive is a folder of files."""
    if file.suffix.lower() == ".zip":
        return _zip_members(stream, file)
    if file.suffix.lower() in COLUMNAR:
        return _columnar_members(stream, file, opt)
    if is_shard:
        return _shard_members(stream, file, opt)
    return (Member(name, image, {}) for name, image in _tar_files(stream, file, reads_fields=False))


# Learn once where each image lies in some archives. Those without random access are copied into the cache folder.


KIND = "archives"
SPARE_ROOM = 1.1


class Scan(NamedTuple):
    """One entry for each image."""

    names: list[str]
    places: np.ndarray
    """The number of its archive, and then the fields of a `Place`."""
    fields: list[dict[str, Cell]]


@contextlib.contextmanager
def opened(file: Path) -> Iterator[IO[bytes]]:
    try:
        with open(file, "rb") as stream:
            yield stream
    except (*DAMAGE, IndexError) as error:
        raise UserError(f"{file} is cut off, damaged or unreadable ({first_line(error)}). Copy it again.") from error


def _stamp(file: Path) -> str:
    with opened(file) as stream:
        status = os.fstat(stream.fileno())
    return f"{zlib.crc32(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()):08x}"


def _telling_fields(fields: dict[str, Cell], opt: Options) -> dict[str, Cell]:
    """Captions and addresses would take more memory than all the rest."""
    words = {name: header_word(name) for name in fields}
    wanted = {header_word(name) for name in (*(opt.label_column or []), opt.split_column, opt.group_column) if name}
    if not (wanted <= set(words.values()) and (opt.label_column or any(map(is_label_header, words.values())))):
        return fields

    def tells(word: str) -> object:
        return (
            word in wanted
            or is_label_header(word)
            or SPLIT_HEADER.fullmatch(word)
            or SPLIT_SWITCH_HEADER.fullmatch(word)
        )

    return {name: value for name, value in fields.items() if tells(words[name])}


class Archives:
    def __init__(self, files: list[Path], root: Path, opt: Options, are_shards: bool) -> None:
        """Images are named by their archives' paths below `root`, and then by their own."""
        self.files, self.root, self.opt, self.are_shards = files, root, opt, are_shards
        stamps = list(map(_stamp, files))
        self.version = f"{zlib.crc32(repr([files, stamps]).encode()):08x}"
        self.readable = list(map(self._readable_form, files, stamps))

    def _readable_form(self, file: Path, stamp: str) -> Path:
        if not needs_converting(file):
            return file
        copy = index.cache_file("converted", file, repr([self.are_shards, self.are_shards and self.opt.image_column]))
        return copy.with_suffix(f".{stamp}{SHARD_SUFFIX}")

    def _to_convert(self) -> list[int]:
        return [number for number, file in enumerate(self.readable) if not file.exists()]

    def _make_room(self) -> None:
        if not (numbers := self._to_convert()):
            return
        for number in numbers:
            for outdated in cache_dir().glob(f"*{self.readable[number].name.split('.')[0]}.*"):  # Partial ones too.
                outdated.unlink()
        needed = SPARE_ROOM * sum(self.files[number].stat().st_size for number in numbers)
        if needed > (free := shutil.disk_usage(cache_dir()).free):
            raise UserError(
                f"{self.files[numbers[0]]} cannot be read at random, so its images must be copied. That takes "
                f"{needed / 1e6:,.0f} MB, and {cache_dir()} has {free / 1e6:,.0f} MB. "
                "Set IMTRAIN_CACHE to a larger disk."
            )
        log.info("Copying the images of %d archives, once and as they are, into %s", len(numbers), cache_dir())

    def _placed(self, found: Iterator[Member], copy: IO[bytes] | None) -> Iterator[tuple[Member, ByteRange]]:
        offset = 0
        for member in found:
            if isinstance(member.image, ByteRange):
                yield member, member.image
                continue
            if copy:
                copy.write(member.image)
            yield member, ByteRange(offset, len(member.image), zlib.crc32(member.image))
            offset += len(member.image)

    def _scan_one(self, number: int) -> Scan:
        file, readable = self.files[number], self.readable[number]
        prefix = "" if file == self.root else f"{os.path.relpath(file, self.root)}/"
        names, places, fields = [], array.array("q"), []
        shared: dict[Any, dict[str, Cell]] = {}

        def read() -> Iterator[Member]:
            with opened(file) as stream:
                yield from members(stream, file, self.opt, self.are_shards)

        with contextlib.nullcontext() if readable.exists() else atomic_write(readable) as copy:
            found = self._placed(read(), copy)
            for member, place in _with_bar(found, file.name, None, "images") if len(self.files) == 1 else found:
                names.append(prefix + member.name)
                places.extend((number, *place))
                telling = _telling_fields(member.fields, self.opt)
                fields.append(shared.setdefault(tuple(telling.items()), telling))
        return Scan(names, np.array(places, np.int64).reshape(-1, 1 + len(ByteRange._fields)), fields)

    def scan(self) -> Scan:
        count = len(self.files)
        scans = list(_with_bar(map_in_workers(self._scan_one, count, 1), "Reading the archives", count, "files"))
        places = np.concatenate([each.places for each in scans])
        return Scan([name for s in scans for name in s.names], places, [row for s in scans for row in s.fields])

    def index(self, build: Callable[[Scan], Indexed], split: str = "") -> Indexed:
        """`build` gives the `places` of its images among its arrays. It runs apart, and takes its memory along."""

        def rebuild() -> Indexed:
            self._make_room()
            return run_apart(lambda: build(self.scan()))

        kind = f"{KIND} {self.files} {split} {table_settings(self.opt) if self.are_shards else ''}"
        return index.cached(self.root, kind, rebuild, self.version, lambda: not self._to_convert())

    def records(self, places: np.ndarray) -> Records:
        return Records(self.readable, places[:, :3], places[:, 3], places[:, 4])


def _with_bar(items: Any, title: str, total: int | None, unit: str) -> Any:
    shown = total != 1 and sys.stderr.isatty()
    return tqdm(items, title, total, leave=False, delay=1, unit=f" {unit}", disable=not shown)


# Zips and tars of ordinary folders. Each is looked at as a folder of its own name.


ABSENT = -1


def _sorted_members(scan: Scan) -> Indexed:
    """Of two members with one name, the later one counts, as it would when they are unpacked."""
    rows = {name: row for row, name in enumerate(scan.names)}
    names = Names.of(order := sorted(rows))
    arrays = {"text": names.text, "ends": names.ends, "places": scan.places[[rows[name] for name in order]]}
    return Indexed(arrays, {"sources": [], "folders": sorted({name.rpartition("/")[0] for name in order})})


class ArchiveTree(Tree):
    def __init__(self, archives: Archives, exclude: Sequence[str], set_apart: Sequence[Path]) -> None:
        super().__init__(archives.root, exclude, set_apart)
        arrays, about = archives.index(_sorted_members)
        self.archives, self.names = archives, Names(arrays["text"], arrays["ends"])
        self.records = archives.records(arrays["places"])
        self.with_images = {self.root / folder for folder in about["folders"]}
        self.children: dict[Path, set[str]] = {self.root: set()}
        for folder in map(Path, about["folders"]):
            for each in folder, *folder.parents:
                self.children.setdefault(self.root / each, set())
                self.children.setdefault(self.root / each.parent, set()).update(each.parts[-1:])

    def has_folder(self, folder: Path) -> bool:
        return folder in self.children

    def read_folder(self, folder: Path) -> Content:
        if not self.has_folder(folder):
            raise UserError(f"the archive has no images in {folder}. Check the path.")
        beside = super().read_folder(folder).files if folder.is_dir() else ()
        return Content(list(self.children[folder]), beside)

    def has_own_images(self, folder: Path) -> bool:
        return folder in self.with_images

    def _prefix_of(self, folder: Path) -> str:
        return os.path.join(folder, "").removeprefix(self.prefix)

    def _rows_below(self, folder: Path) -> range:
        prefix = self._prefix_of(folder)
        return range(*(bisect.bisect_left(self.names, each) for each in (prefix, prefix + chr(0x10FFFF))))

    def all_images(self, folder: Path, visited: list[str]) -> list[str]:
        start = len(self._prefix_of(folder))
        return [self.names[row][start:] for row in self._rows_below(folder)]

    def index(self, folder: Path, kind: str, build: Callable[[], Listing], made_of: str = "") -> Indexed:
        def with_members() -> Indexed:
            listing = build()
            rows = dict(zip(self.all_images(folder, []), self._rows_below(folder), strict=True))
            members = np.array([rows.get(name, ABSENT) for name in listing.names], np.int64)
            files = [source for source in listing.sources if os.path.isfile(source)]
            return listing._replace(sources=files, arrays={**listing.arrays, "members": members}).indexed()

        return cached(folder, kind + self.view, lambda: run_apart(with_members), self.archives.version + made_of)

    def split(self, folder: Path, indexed: Indexed) -> Split:
        members, records = indexed.arrays["members"], self.records

        def read(row: int) -> bytes:
            if members[row] == ABSENT:
                raise UnreadableImageError(os.strerror(errno.ENOENT))
            return records.read(members[row])

        return dataclasses.replace(split_from_index(folder, indexed), read_row=read)
