"""Read images from archives without unpacking them.

An archive is scanned once, to find each image's byte range. If its format has no random access, the scan also copies
the images into the cache folder. `ArchiveTree` presents zips and tars as folders, and shards.py reads labelled shards.
"""

import array
import bisect
import bz2
import contextlib
import dataclasses
import errno
import gzip
import logging
import lzma
import os
import posixpath
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from imtrain.data.decode import UnreadableImageError
from imtrain.data.readers.folders import FolderEntries, Tree, is_hidden, is_image_name
from imtrain.data.readers.index import IndexEntry, Listing, cache_file, cached_entry, progress_bar
from imtrain.data.readers.pack import SHARD_SUFFIX, Records
from imtrain.data.readers.split import Names, Split, file_stamp
from imtrain.data.readers.tables import Cell
from imtrain.data.workers import map_in_workers, run_in_subprocess
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import atomic_write, cache_dir

log = logging.getLogger("imtrain")

DECOMPRESSORS: dict[str, Any] = {".gz": gzip, ".tgz": gzip, ".bz2": bz2, ".xz": lzma}
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
READ_ERRORS = (
    *(OSError, EOFError, ValueError, IndexError, struct.error),
    *(zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile),
)
ZIP_NAME_LENGTHS, ZIP_HEADER_BYTES = 26, 30  # Offsets in a member's local header.
ZIP_ENCRYPTED, ZIP_UTF_8 = 0x1, 0x800
MAX_FIELD_BYTES = 2**20
DISK_SPACE_MARGIN = 1.1
ARCHIVES_KIND = "archives"  # How `Split.kind` begins for shards.
NOT_IN_ARCHIVE = -1


class ByteRange(NamedTuple):
    offset: int
    size: int
    checksum: int = -1
    is_deflated: bool = False


class Member(NamedTuple):
    """One image in an archive."""

    name: str
    image: ByteRange | bytes
    """The image's location, or its bytes if it cannot be read in place."""
    fields: dict[str, Cell]
    """The label and other values that a shard stores with the image."""


class Scan(NamedTuple):
    """The members of some archives, with a row per image."""

    names: list[str]
    locations: np.ndarray
    """The index of the archive, followed by the fields of a `ByteRange`."""
    fields: list[dict[str, Cell]]


MemberReader = Callable[[IO[bytes], Path], Iterator[Member]]


@contextlib.contextmanager
def open_archive(file: Path) -> Iterator[IO[bytes]]:
    try:
        with open(file, "rb") as stream:
            yield stream
    except READ_ERRORS as error:
        raise UserError(f"{file} is truncated, damaged or unreadable ({first_line(error)}). Copy it again.") from error


def _member_path(name: str) -> str | None:
    """A member's normalised path, or None if it is hidden."""
    name = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    return None if any(map(is_hidden, name.split("/"))) else name


def _zip_members(stream: IO[bytes], file: Path) -> Iterator[Member]:
    for entry in zipfile.ZipFile(stream).infolist():
        # Linux and macOS write UTF-8 names without setting the flag.
        decoded = entry.filename if entry.flag_bits & ZIP_UTF_8 else os.fsdecode(entry.filename.encode("cp437"))
        if not entry.is_dir() and (name := _member_path(decoded)) and is_image_name(name):
            if entry.flag_bits & ZIP_ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UserError(f"{file} is encrypted or uses an unsupported compression method. Unpack it.")
            stream.seek(entry.header_offset + ZIP_NAME_LENGTHS)
            offset = entry.header_offset + ZIP_HEADER_BYTES + sum(struct.unpack("<HH", stream.read(4)))
            yield Member(name, ByteRange(offset, entry.compress_size, entry.CRC, bool(entry.compress_type)), {})


def tar_files(stream: IO[bytes], file: Path, with_fields: bool) -> Iterator[tuple[str, ByteRange | bytes]]:
    """Yield each image of a tar and, `with_fields`, the content of every other small file."""
    codec = DECOMPRESSORS.get(file.suffix.lower())
    plain = codec.open(stream) if codec else stream
    archive: Any = tarfile.open(fileobj=plain, mode="r:")
    while entry := archive.next():
        archive.members.clear()  # Otherwise tarfile keeps every header in memory.
        if entry.isdir() or (name := _member_path(entry.name)) is None:
            continue
        if is_image_name(name) and not codec:
            yield name, ByteRange(entry.offset_data, entry.size)  # A link has size 0, so it reads as an empty file.
        elif is_image_name(name) or (with_fields and entry.size < MAX_FIELD_BYTES):
            yield name, archive.extractfile(entry).read() if entry.isfile() else b""
    # tarfile stops silently at a truncated or damaged header. A complete tar has a second block of zeros here.
    if plain.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("the end-of-archive marker is missing")


def _image_members(stream: IO[bytes], file: Path) -> Iterator[Member]:
    if file.suffix.lower() == ".zip":
        return _zip_members(stream, file)
    return (Member(name, image, {}) for name, image in tar_files(stream, file, with_fields=False))


class Archives:
    """A set of archives. An image's name is its archive's path relative to `root`, followed by its path inside.

    `copy_key` names the cached copies. It says whether the archives are shards, and which image column is read.
    """

    def __init__(self, files: list[Path], root: Path, read_members: MemberReader, copy_key: str) -> None:
        self.files, self.root, self.read_members = files, root, read_members
        self.seekable_files, stamps = [], []
        for file in files:
            with open_archive(file) as stream:
                stamps.append(file_stamp(file, os.fstat(stream.fileno())))
            copy = cache_file("converted", file, copy_key).with_suffix(f".{stamps[-1]:x}{SHARD_SUFFIX}")
            self.seekable_files.append(copy if file.suffix.lower() in (*DECOMPRESSORS, *COLUMNAR_SUFFIXES) else file)
        self.version = f"{zlib.crc32(repr(stamps).encode()):08x}"

    def index(self, build: Callable[[Scan], IndexEntry], kind: str = "") -> IndexEntry:
        """Return the cached result of `build`, which must include the `locations` of its images among its arrays."""

        def rebuild() -> IndexEntry:
            self._prepare_copies()
            return run_in_subprocess(lambda: build(self._scan()))  # In a subprocess, so that its memory is returned.

        kind = f"{ARCHIVES_KIND} {self.files} {kind}"
        return cached_entry(self.root, kind, rebuild, self.version, is_valid=lambda: not self._missing_copies())

    def records(self, entry: IndexEntry) -> Records:
        locations = entry.arrays["locations"]
        return Records(self.seekable_files, locations[:, :3], locations[:, 3], locations[:, 4])

    def _missing_copies(self) -> dict[Path, Path]:
        return {file: copy for file, copy in zip(self.files, self.seekable_files, strict=True) if not copy.exists()}

    def _prepare_copies(self) -> None:
        """Delete outdated and partial copies, and check that the new ones will fit on the disk."""
        if not (missing := self._missing_copies()):
            return
        for copy in missing.values():
            for outdated in cache_dir().glob(f"*{copy.name.split('.')[0]}.*"):
                outdated.unlink()
        needed = DISK_SPACE_MARGIN * sum(file.stat().st_size for file in missing)
        if needed > (free := shutil.disk_usage(cache_dir()).free):
            raise UserError(
                f"{next(iter(missing))} has no random access, so its images must be copied. That needs "
                f"{needed / 1e6:,.0f} MB, but {cache_dir()} has {free / 1e6:,.0f} MB free. "
                "Set IMTRAIN_CACHE to a folder on a larger disk."
            )
        log.info("Copying the images of %d archives into %s. This happens only once.", len(missing), cache_dir())

    def _members(self, file: Path) -> Iterator[Member]:
        # As a generator of its own, this does not report a failure to write the copy as damage to the archive.
        with open_archive(file) as stream:
            yield from self.read_members(stream, file)

    def _scan_one(self, number: int) -> Scan:
        file, seekable = self.files[number], self.seekable_files[number]
        prefix = "" if file == self.root else f"{os.path.relpath(file, self.root)}/"
        names, locations, fields, offset = [], array.array("q"), [], 0
        interned: dict[Any, dict[str, Cell]] = {}
        members: Iterable[Member] = self._members(file)
        if len(self.files) == 1:
            members = progress_bar(members, file.name, None, "images")
        with contextlib.nullcontext() if seekable.exists() else atomic_write(seekable) as copy:
            for name, image, values in members:
                if isinstance(image, bytes):
                    if copy:
                        copy.write(image)
                    image = ByteRange(offset, len(image), zlib.crc32(image))
                    offset += image.size
                names.append(prefix + name)
                locations.extend((number, *image))
                fields.append(interned.setdefault(tuple(values.items()), values))
        return Scan(names, np.array(locations, np.int64).reshape(-1, 1 + len(ByteRange._fields)), fields)

    def _scan(self) -> Scan:
        count = len(self.files)
        scans = list(progress_bar(map_in_workers(self._scan_one, count, 1), "Reading the archives", count, "files"))
        locations = np.concatenate([scan.locations for scan in scans])
        return Scan([name for s in scans for name in s.names], locations, [row for s in scans for row in s.fields])


def _index_by_name(scan: Scan) -> IndexEntry:
    """Sort the members by name. Of two with the same name, the later one wins, as it would when unpacking."""
    rows = {name: row for row, name in enumerate(scan.names)}
    order = sorted(rows)
    names = Names.of(order)
    arrays = {"text": names.text, "ends": names.ends, "locations": scan.locations[[rows[name] for name in order]]}
    return IndexEntry(arrays, {"sources": [], "folders": sorted({name.rpartition("/")[0] for name in order})})


class ArchiveTree(Tree):
    """A view of zips and tars in which each archive is a folder with the archive's name."""

    def __init__(self, files: list[Path], root: Path, exclude: Sequence[str], reserved: Sequence[Path]) -> None:
        super().__init__(root, exclude, reserved)
        archives = Archives(files, root, _image_members, copy_key=repr([False, False]))
        arrays, metadata = entry = archives.index(_index_by_name)
        self.version, self.records = archives.version, archives.records(entry)
        self.names = Names(arrays["text"], arrays["ends"])
        self.folders_with_images = {root / folder for folder in metadata["folders"]}
        self.children: dict[Path, set[str]] = {root: set()}
        for folder in map(Path, metadata["folders"]):
            for each in folder, *folder.parents:
                self.children.setdefault(root / each, set())
                self.children.setdefault(root / each.parent, set()).update(each.parts[-1:])

    def has_folder(self, folder: Path) -> bool:
        return folder in self.children

    def scan_folder(self, folder: Path) -> FolderEntries:
        if not self.has_folder(folder):
            raise UserError(f"the archive has no images in {folder}. Check the path.")
        files_on_disk = super().scan_folder(folder).files if folder.is_dir() else ()
        return FolderEntries(list(self.children[folder]), files_on_disk)

    def has_loose_images(self, folder: Path) -> bool:
        return folder in self.folders_with_images

    def _rows_in(self, folder: Path) -> dict[str, int]:
        """The row of each image under a folder, by its path relative to that folder."""
        prefix = os.path.join(folder, "").removeprefix(self.prefix)
        start, end = (bisect.bisect_left(self.names, bound) for bound in (prefix, prefix + chr(0x10FFFF)))
        return {self.names[row].removeprefix(prefix): row for row in range(start, end)}

    def all_images(self, folder: Path, visited: list[str]) -> list[str]:
        return list(self._rows_in(folder))

    def index(self, folder: Path, kind: str, build: Callable[[], Listing], depends_on: str = "") -> IndexEntry:
        def build_entry() -> IndexEntry:
            listing, rows = build(), self._rows_in(folder)
            members = np.array([rows.get(name, NOT_IN_ARCHIVE) for name in listing.names], np.int64)
            files = [source for source in listing.sources if os.path.isfile(source)]
            return listing._replace(sources=files, arrays={**listing.arrays, "members": members}).to_entry()

        return cached_entry(
            folder, kind + self.cache_key, lambda: run_in_subprocess(build_entry), self.version + depends_on
        )

    def split(self, folder: Path, entry: IndexEntry) -> Split:
        members, records = entry.arrays["members"], self.records

        def read(row: int) -> bytes:
            if members[row] == NOT_IN_ARCHIVE:
                raise UnreadableImageError(os.strerror(errno.ENOENT))
            return records.read(members[row])

        return dataclasses.replace(entry.to_split(folder), read_row=read)
