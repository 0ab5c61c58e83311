"""Read and write packs, which store a data set in a few large files. docs/data.md describes the format."""

import dataclasses
import json
import os
import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from imtrain.data.dataset import UnreadableFiles
from imtrain.data.decode import TILED_MAGIC, DeepPicture, UnreadableImageError, encode_tiled, open_image, whole
from imtrain.data.readers.holdout import DataHistory, draw_parts
from imtrain.data.readers.index import index_arrays, split_from_arrays, with_contents
from imtrain.data.readers.split import Contents, Split
from imtrain.data.transforms import resize, strongest_shrink
from imtrain.data.workers import map_in_workers
from imtrain.distributed.comm import ProcessGroup
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import Retrier, atomic_write, new_folder, write_text
from imtrain.system.hardware import max_open_files

# Images that lie end to end in a few large files: a pack's shards, or archives.


MAX_OPEN_FILES = min(256, max_open_files() // 8)  # For each split, so that the workers' pipes have room too.


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


class Records:
    """Each row of `places` is a file's number, an offset and a size. A checksum is a CRC-32, or -1 for none."""

    def __init__(
        self, files: list[Path], places: np.ndarray, checksums: np.ndarray | None, is_deflated: np.ndarray | None = None
    ) -> None:
        self.files, self.places, self.checksums, self.is_deflated = files, places, checksums, is_deflated
        self.patience = Retrier()
        self.open_files: dict[int, int] = {}
        weakref.finalize(self, _close_all, self.open_files)

    def _read_bytes(self, file: int, offset: int, size: int) -> bytes:
        if file not in self.open_files:
            if len(self.open_files) >= MAX_OPEN_FILES:
                os.close(self.open_files.popitem()[1])
            self.open_files[file] = os.open(self.files[file], os.O_RDONLY)
        try:
            return os.pread(self.open_files[file], size, offset)  # It shares no position between forked workers.
        except OSError:
            os.close(self.open_files.pop(file))  # After a network folder has been away, it must be opened again.
            raise

    def read(self, row: int) -> bytes:
        file, offset, size = self.places[row].tolist()
        try:
            record = self.patience.retry(lambda: self._read_bytes(file, offset, size), self.files[file])
            if self.is_deflated is not None and self.is_deflated[row]:
                record = zlib.decompress(record, -zlib.MAX_WBITS)
            is_whole = self.checksums is None or self.checksums[row] < 0 or zlib.crc32(record) == self.checksums[row]
        except OSError as error:
            raise UnreadableImageError(f"{self.files[file]}: {error.strerror}") from error
        except zlib.error:
            is_whole = False
        if not is_whole:
            raise UnreadableImageError(f"its record in {self.files[file].name} is damaged")
        return record


# Read a pack: a few large files of records that are read at random. docs/data.md describes the format.


FORMAT_VERSION = 2
MANIFEST, SHARD_SUFFIX = "pack.json", ".shard"
REMEDY = "Copy the pack again, or make it anew with python -m imtrain.pack."


def is_pack(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"*-00000{SHARD_SUFFIX}"))


def manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in manifest.items() if key != "checksum"}).encode())


def _read_index(file: Path, about: dict[str, Any], shard_sizes: list[int]) -> dict[str, np.ndarray]:
    try:
        content = Retrier().retry(file.read_bytes, file)
        if "index_checksum" in about and zlib.crc32(content) != about["index_checksum"]:
            raise ValueError("its checksum is wrong")
        arrays = safetensors.numpy.load(content)
        # Format 1 has no checksums, but a number that is out of bounds must not end in a traceback there either.
        shards, offsets, sizes = arrays["records"].T
        lowest = min(arrays["records"].min(), arrays["labels"].min() + (arrays["labels"].ndim == 2))
        is_outside = (offsets + sizes > np.take(shard_sizes, shards)).any() or lowest < 0
        are_names_whole = np.array_equal(np.flatnonzero(arrays["text"] == 0), arrays["ends"])
        if is_outside or arrays["labels"].max() >= len(about["classes"]) or not are_names_whole:
            raise ValueError("it points outside the pack")
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). {REMEDY}") from error
    return arrays


def _read_split(folder: Path, name: str, manifest: dict[str, Any]) -> Split:
    about, index = manifest["splits"][name], folder / f"{name}.index"
    arrays = _read_index(index, about, [manifest["sizes"][shard] for shard in about["shards"]])
    records = Records([folder / shard for shard in about["shards"]], arrays["records"], arrays.get("checksums"))
    return dataclasses.replace(
        split_from_arrays(folder / name, arrays, about["classes"]),
        read_row=records.read,
        # Those of the original files, so that weights know an image again in the folder and in any pack of it.
        contents=Contents(arrays["digests"], arrays["extents"]) if "digests" in arrays else None,
        declares_classes=about.get("declares_classes", False),
        kind="pack",
        version=str(index.stat().st_ctime_ns),
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_checked = "checksum" in manifest or manifest["format_version"] == 2
        if is_checked and manifest["checksum"] != manifest_checksum(manifest):
            raise ValueError(f"the checksum of {MANIFEST} is wrong")
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"the pack {folder} has the newer format {manifest['format_version']}. Update imtrain.")
        for name, about in manifest["splits"].items():
            for file in [f"{name}.index", *about["shards"]]:
                found, size = (folder / file).stat().st_size, manifest["sizes"][file]
                if found != size:
                    raise UserError(f"{folder / file} is cut off or changed: {found} bytes, not {size}. {REMEDY}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"the pack {folder} is incomplete or damaged ({error}). {REMEDY}") from error
    return manifest


def read_pack(folder: Path) -> tuple[dict[str, Callable[[], Split]], bool]:
    """A reader for each of the pack's splits, and whether some images in it have the 16-bit scale of format 1."""
    manifest = _read_manifest(folder)
    readers: dict[str, Callable[[], Split]] = {n: partial(_read_split, folder, n, manifest) for n in manifest["splits"]}
    if manifest["format_version"] > 1 or "train" not in readers:
        return readers, False
    with open(folder / manifest["splits"]["train"]["shards"][0], "rb") as shard:
        return readers, shard.read(len(TILED_MAGIC)) == TILED_MAGIC


# Write a pack.


SHARD_BYTES = 4 * 2**30
KEPT_AS_IS_SIDE = 128  # Smaller images would lose detail and gain no speed.

Record = bytes | UnreadableImageError


@dataclasses.dataclass(frozen=True)
class Coding:
    """How training images are coded again."""

    max_side: int
    quality: int

    def record(self, split: Split, index: int, keep_as_is: bool) -> Record:
        try:
            data = split.read(index)
            picture = open_image(data)
            longest = max(picture.height, picture.width)
            if not isinstance(data, bytes):
                raise UserError(f"the source of {split.root} gives decoded images. A pack needs their files' bytes.")
            if isinstance(picture, DeepPicture):  # Kept whole, as its range is for each run to choose.
                picture.values()
                return data
            pixels = picture.region(whole(picture), strongest_shrink(longest, self.max_side))
        except UnreadableImageError as error:
            return error
        if keep_as_is or longest <= min(self.max_side, KEPT_AS_IS_SIDE):
            return data
        scale = min(1, self.max_side / longest)
        height, width = max(1, round(picture.height * scale)), max(1, round(picture.width * scale))
        return encode_tiled(resize(pixels, height, width, "bilinear"), self.quality)


def _write_split(
    folder: Path, name: str, split: Split, records: Iterator[Record], unreadable: UnreadableFiles
) -> dict[str, Any]:
    """An unreadable file gets an empty record, so that training treats it as it would in the folder."""
    places, checksums = np.zeros((len(split), 3), np.int64), np.zeros(len(split), np.uint32)
    shards: list[str] = []
    numbered = enumerate(tqdm(records, desc=name, total=len(split), unit=" images", mininterval=1))
    row = -1
    while row < len(split) - 1:
        shards.append(f"{name}-{len(shards):05d}{SHARD_SUFFIX}")
        with atomic_write(folder / shards[-1]) as shard:
            for row, record in numbered:
                if isinstance(record, UnreadableImageError):
                    unreadable.note(name, np.array([row]), {row: str(record)})
                    unreadable.share()
                    record = b""
                places[row] = len(shards) - 1, shard.tell(), len(record)
                checksums[row] = zlib.crc32(record)
                shard.write(record)
                if shard.tell() >= SHARD_BYTES:
                    break
    assert split.contents is not None
    arrays = index_arrays(split.names, split.labels, split.stored_groups) | split.contents._asdict()
    content = safetensors.numpy.save(arrays | {"records": places, "checksums": checksums})
    with atomic_write(folder / f"{name}.index") as index:
        index.write(content)
    return {
        "classes": split.classes,
        "declares_classes": split.declares_classes,
        "shards": shards,
        "index_checksum": zlib.crc32(content),
    }


def _records(split: Split, keep_as_is: np.ndarray, coding: Coding) -> Iterator[Record]:
    return map_in_workers(lambda index: coding.record(split, index, keep_as_is[index]), len(split))


def write_pack(out: Path, splits: dict[str, Split], coding: Coding, val_fraction: float) -> int:
    """Returns the pack's size in bytes. The images that will be scored are stored as they are."""
    splits = {name: with_contents(split) for name, split in splits.items()}
    unreadable = UnreadableFiles(splits, ProcessGroup())
    with new_folder(out) as folder:
        written = {}
        for name, split in splits.items():
            is_scored = np.full(len(split), name != "train")
            if "val" not in splits:
                is_scored = draw_parts(split, None, val_fraction, DataHistory()).parts == 0
            written[name] = _write_split(folder, name, split, _records(split, is_scored, coding), unreadable)
        sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("[!.]*"))}
        manifest = {"format_version": FORMAT_VERSION, **dataclasses.asdict(coding), "sizes": sizes, "splits": written}
        write_text(folder / MANIFEST, json.dumps(manifest | {"checksum": manifest_checksum(manifest)}, indent=1))
    return sum(sizes.values())
