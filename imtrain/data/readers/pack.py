"""Read and write packs, which store a data set in a few large files. docs/data.md describes the format."""

import dataclasses
import json
import os
import weakref
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from imtrain.data.dataset import UnreadableFiles
from imtrain.data.decode import HighDepthImage, UnreadableImageError, encode_tiled, full_box, open_image
from imtrain.data.readers.holdout import DataHistory, assign_folds
from imtrain.data.readers.index import split_from_arrays, with_contents
from imtrain.data.readers.split import Contents, Reader, Split, file_stamp
from imtrain.data.transforms import max_reduction, resize
from imtrain.data.workers import map_in_workers
from imtrain.distributed.comm import ProcessGroup
from imtrain.migrations import migrate_pack_manifest
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import Retrier, atomic_write, new_folder, write_text
from imtrain.system.hardware import max_open_files

FORMAT_VERSION = 2
MANIFEST, SHARD_SUFFIX = "pack.json", ".shard"
SHARD_BYTES = 4 * 2**30
MAX_UNCHANGED_SIDE = 128  # Re-encoding smaller images would lose detail and gain no speed.
MAX_OPEN_FILES = min(256, max_open_files() // 8)  # Per split. This leaves descriptors for the workers' pipes.
REMEDY = "Copy the pack again, or recreate it with python -m imtrain.pack."

Record = bytes | UnreadableImageError


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


class Records:
    """Random access to images inside large files: a pack's shards, or archives.

    Each row of `locations` is a file index, an offset and a size. A checksum is a CRC-32, or -1 if there is none.
    """

    def __init__(
        self,
        files: list[Path],
        locations: np.ndarray,
        checksums: np.ndarray | None,
        is_deflated: np.ndarray | None = None,
    ) -> None:
        self.files, self.locations, self.checksums, self.is_deflated = files, locations, checksums, is_deflated
        self.retrier = Retrier()
        self.open_files: dict[int, int] = {}
        weakref.finalize(self, _close_all, self.open_files)

    def _read_bytes(self, file: int, offset: int, size: int) -> bytes:
        if file not in self.open_files:
            if len(self.open_files) >= MAX_OPEN_FILES:
                os.close(self.open_files.popitem()[1])
            self.open_files[file] = os.open(self.files[file], os.O_RDONLY)
        try:
            return os.pread(self.open_files[file], size, offset)  # Forked workers would share a file position.
        except OSError:
            os.close(self.open_files.pop(file))  # After a network outage, the file must be reopened.
            raise

    def read(self, row: int) -> bytes:
        file, offset, size = self.locations[row].tolist()
        try:
            record = self.retrier.retry(lambda: self._read_bytes(file, offset, size), self.files[file])
            if self.is_deflated is not None and self.is_deflated[row]:
                record = zlib.decompress(record, -zlib.MAX_WBITS)
            is_intact = self.checksums is None or self.checksums[row] < 0 or zlib.crc32(record) == self.checksums[row]
        except OSError as error:
            raise UnreadableImageError(f"{self.files[file]}: {error.strerror}") from error
        except zlib.error:
            is_intact = False
        if not is_intact:
            raise UnreadableImageError(f"its record in {self.files[file].name} is damaged")
        return record


def is_pack(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"*-00000{SHARD_SUFFIX}"))


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in manifest.items() if key != "checksum"}).encode())


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        # The checksum comes first, so that a damaged version number is reported as damage.
        if ("checksum" in manifest or version == FORMAT_VERSION) and manifest["checksum"] != _manifest_checksum(
            manifest
        ):
            raise ValueError(f"the checksum of {MANIFEST} is wrong")
        if version > FORMAT_VERSION:
            raise UserError(f"the pack {folder} has the newer format {version}. Update imtrain.")
        for name, info in manifest["splits"].items():
            for file in [f"{name}.index", *info["shards"]]:
                size, expected = (folder / file).stat().st_size, manifest["sizes"][file]
                if size != expected:
                    raise UserError(f"{folder / file} is truncated or changed: {size} bytes, not {expected}. {REMEDY}")
        if version < FORMAT_VERSION:
            migrate_pack_manifest(folder, manifest)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"the pack {folder} is incomplete or damaged ({error}). {REMEDY}") from error
    return manifest


def _read_index(file: Path, info: dict[str, Any], shard_sizes: list[int]) -> dict[str, np.ndarray]:
    try:
        content = Retrier().retry(file.read_bytes, file)
        if info["index_checksum"] not in (None, zlib.crc32(content)):
            raise ValueError("its checksum is wrong")
        arrays = safetensors.numpy.load(content)
        # Without a checksum, a damaged number would otherwise cause a traceback later.
        shards, offsets, sizes = arrays["records"].T
        lowest = min(arrays["records"].min(), arrays["labels"].min() + (arrays["labels"].ndim == 2))
        is_out_of_range = (offsets + sizes > np.take(shard_sizes, shards)).any() or lowest < 0
        are_names_intact = np.array_equal(np.flatnonzero(arrays["text"] == 0), arrays["ends"])
        if is_out_of_range or arrays["labels"].max() >= len(info["classes"]) or not are_names_intact:
            raise ValueError("it points outside the pack")
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). {REMEDY}") from error
    return arrays


def _read_split(folder: Path, name: str, manifest: dict[str, Any]) -> Split:
    info, index = manifest["splits"][name], folder / f"{name}.index"
    arrays = _read_index(index, info, [manifest["sizes"][shard] for shard in info["shards"]])
    records = Records([folder / shard for shard in info["shards"]], arrays["records"], arrays.get("checksums"))
    return dataclasses.replace(
        split_from_arrays(folder / name, arrays, info["classes"]),
        read_row=records.read,
        # The digests are those of the original files, so a checkpoint recognises an image in the folder and the pack.
        contents=Contents(arrays["digests"], arrays["extents"]) if "digests" in arrays else None,
        declares_classes=info["declares_classes"],
        kind="pack",
        version=str(file_stamp(index, index.stat())),
    )


def read_pack(folder: Path) -> tuple[dict[str, Reader], bool]:
    """Return a reader for each of the pack's splits, and the value of `Source.has_16_bit_scale`."""
    manifest = _read_manifest(folder)
    readers: dict[str, Reader] = {name: partial(_read_split, folder, name, manifest) for name in manifest["splits"]}
    return readers, manifest.get("has_16_bit_scale", False)


def _encode_record(split: Split, keep_original: np.ndarray, max_side: int, quality: int, index: int) -> Record:
    """Shrink and re-encode one image. Images that are stored unchanged are decoded too, to find unreadable ones."""
    try:
        data = split.read(index)
        picture = open_image(data)
        longest = max(picture.height, picture.width)
        if not isinstance(data, bytes):
            raise UserError(f"the source of {split.root} returns decoded images, but a pack needs the files' bytes.")
        if isinstance(picture, HighDepthImage):  # It stays unchanged, because each run chooses its own pixel range.
            picture.values()
            return data
        pixels = picture.region(full_box(picture), max_reduction(longest, max_side))
    except UnreadableImageError as error:
        return error
    if keep_original[index] or longest <= min(max_side, MAX_UNCHANGED_SIDE):
        return data
    scale = min(1, max_side / longest)
    height, width = max(1, round(picture.height * scale)), max(1, round(picture.width * scale))
    return encode_tiled(resize(pixels, height, width, "bilinear"), quality)


def _write_split(
    folder: Path, name: str, split: Split, records: Iterator[Record], unreadable: UnreadableFiles
) -> dict[str, Any]:
    """Write a split's shards and index, and return its entry for the manifest."""
    locations, checksums = np.zeros((len(split), 3), np.int64), np.zeros(len(split), np.uint32)
    shards: list[str] = []
    numbered = enumerate(tqdm(records, desc=name, total=len(split), unit=" images", mininterval=1))
    row = -1
    while row < len(split) - 1:
        shards.append(f"{name}-{len(shards):05d}{SHARD_SUFFIX}")
        with atomic_write(folder / shards[-1]) as shard:
            for row, record in numbered:
                if isinstance(record, UnreadableImageError):
                    unreadable.record_batch(name, np.array([row]), {row: str(record)})
                    unreadable.sync_ranks()
                    record = b""  # Training then treats it as unreadable, as it would in the folder.
                locations[row] = len(shards) - 1, shard.tell(), len(record)
                checksums[row] = zlib.crc32(record)
                shard.write(record)
                if shard.tell() >= SHARD_BYTES:
                    break
    assert split.contents is not None
    arrays = {"text": split.names.text, "ends": split.names.ends, "labels": split.labels, **split.contents._asdict()}
    if split.stored_groups is not None:
        arrays["groups"] = split.stored_groups
    content = safetensors.numpy.save(arrays | {"records": locations, "checksums": checksums})
    with atomic_write(folder / f"{name}.index") as index:
        index.write(content)
    return {
        "classes": split.classes,
        "declares_classes": split.declares_classes,
        "shards": shards,
        "index_checksum": zlib.crc32(content),
    }


def write_pack(out: Path, splits: dict[str, Split], max_side: int, quality: int, val_fraction: float) -> int:
    """Write a pack and return its size in bytes. Images that will be evaluated are stored unchanged."""
    splits = {name: with_contents(split) for name, split in splits.items()}
    unreadable = UnreadableFiles(splits, ProcessGroup())
    with new_folder(out) as folder:
        written = {}
        for name, split in splits.items():
            is_evaluated = np.full(len(split), name != "train")
            if "val" not in splits:
                is_evaluated = assign_folds(split, None, val_fraction, DataHistory()).fold_ids == 0
            records = map_in_workers(partial(_encode_record, split, is_evaluated, max_side, quality), len(split))
            written[name] = _write_split(folder, name, split, records, unreadable)
        sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("[!.]*"))}
        manifest = {
            "format_version": FORMAT_VERSION,
            "max_side": max_side,
            "quality": quality,
            "sizes": sizes,
            "splits": written,
        }
        write_text(folder / MANIFEST, json.dumps(manifest | {"checksum": _manifest_checksum(manifest)}, indent=1))
    return sum(sizes.values())
