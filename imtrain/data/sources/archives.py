"""Learn once where each image lies in some archives. Those without random access are copied into the cache folder."""

import array
import contextlib
import logging
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from imtrain.data.pipeline.workers import map_in_workers, run_apart
from imtrain.data.sources import index
from imtrain.data.sources.archive_formats import DAMAGE, Member, Place, members, needs_converting
from imtrain.data.sources.columns import SPLIT_HEADER, SPLIT_SWITCH_HEADER, is_label_header
from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.index import Indexed
from imtrain.data.sources.pack import SHARD_SUFFIX
from imtrain.data.sources.records import Records
from imtrain.data.sources.tables import Cell, header_word
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import atomic_write, cache_dir

log = logging.getLogger("imtrain")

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


def _telling_fields(fields: dict[str, Cell], flags: SourceFlags) -> dict[str, Cell]:
    """Captions and addresses would take more memory than all the rest."""
    words = {name: header_word(name) for name in fields}
    wanted = {
        header_word(name) for name in (*(flags.label_column or []), flags.split_column, flags.group_column) if name
    }
    if not (wanted <= set(words.values()) and (flags.label_column or any(map(is_label_header, words.values())))):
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
    def __init__(self, files: list[Path], root: Path, flags: SourceFlags, are_shards: bool) -> None:
        """Images are named by their archives' paths below `root`, and then by their own."""
        self.files, self.root, self.flags, self.are_shards = files, root, flags, are_shards
        stamps = list(map(_stamp, files))
        self.version = f"{zlib.crc32(repr([files, stamps]).encode()):08x}"
        self.readable = list(map(self._readable_form, files, stamps))

    def _readable_form(self, file: Path, stamp: str) -> Path:
        if not needs_converting(file):
            return file
        copy = index.cache_file("converted", file, repr([self.are_shards, self.are_shards and self.flags.image_column]))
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

    def _placed(self, found: Iterator[Member], copy: IO[bytes] | None) -> Iterator[tuple[Member, Place]]:
        offset = 0
        for member in found:
            if isinstance(member.image, Place):
                yield member, member.image
                continue
            if copy:
                copy.write(member.image)
            yield member, Place(offset, len(member.image), zlib.crc32(member.image))
            offset += len(member.image)

    def _scan_one(self, number: int) -> Scan:
        file, readable = self.files[number], self.readable[number]
        prefix = "" if file == self.root else f"{os.path.relpath(file, self.root)}/"
        names, places, fields = [], array.array("q"), []
        shared: dict[Any, dict[str, Cell]] = {}

        def read() -> Iterator[Member]:
            with opened(file) as stream:
                yield from members(stream, file, self.flags, self.are_shards)

        with contextlib.nullcontext() if readable.exists() else atomic_write(readable) as copy:
            found = self._placed(read(), copy)
            for member, place in _with_bar(found, file.name, None, "images") if len(self.files) == 1 else found:
                names.append(prefix + member.name)
                places.extend((number, *place))
                telling = _telling_fields(member.fields, self.flags)
                fields.append(shared.setdefault(tuple(telling.items()), telling))
        return Scan(names, np.array(places, np.int64).reshape(-1, 1 + len(Place._fields)), fields)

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

        kind = f"{KIND} {self.files} {split} {self.flags.reading if self.are_shards else ''}"
        return index.cached(self.root, kind, rebuild, self.version, lambda: not self._to_convert())

    def records(self, places: np.ndarray) -> Records:
        return Records(self.readable, places[:, :3], places[:, 3], places[:, 4])


def _with_bar(items: Any, title: str, total: int | None, unit: str) -> Any:
    shown = total != 1 and sys.stderr.isatty()
    return tqdm(items, title, total, leave=False, delay=1, unit=f" {unit}", disable=not shown)
