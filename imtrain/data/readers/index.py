"""An index in the cache folder of each split's file list and content hashes, so that later starts are quick."""

import dataclasses
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import safetensors.numpy
from tqdm import tqdm

from imtrain.data.decode import StoredImage, UnreadableImageError
from imtrain.data.pixel_range import Extent, extent_of
from imtrain.data.readers.split import (
    MISSING,
    NO_STAMP,
    Contents,
    FileReader,
    IndexedFiles,
    Names,
    Split,
    digest_of,
    stamp_of,
)
from imtrain.data.workers import map_in_workers
from imtrain.system.files import atomic_write, cache_dir, one_at_a_time

# Remember a listing of images in the cache folder, for as long as what it was made from is unchanged.


INDEX_VERSION = 3
# A change within a file system's time resolution would leave the same stamp.
SETTLED_NS = 2 * 10**9
# These set a folder's change time whenever its entries change. Object stores, FAT and many FUSE mounts do not.
KEEP_CHANGE_TIMES = frozenset(
    "ext2 ext3 ext4 xfs btrfs zfs f2fs bcachefs tmpfs overlay nfs nfs4 lustre gpfs beegfs ceph wekafs apfs".split()
)


class Indexed(NamedTuple):
    arrays: dict[str, np.ndarray]
    about: dict[str, Any]


class Listing(NamedTuple):
    names: list[str]
    labels: np.ndarray
    classes: list[str]
    sources: list[str]
    """The folders and files whose change, coming or going would change the listing."""
    arrays: Mapping[str, np.ndarray] = {}
    """Whatever else is known of each image, such as its `groups`."""
    notes: tuple[str, ...] = ()
    declares_classes: bool = False

    def indexed(self) -> Indexed:
        about = {
            "sources": self.sources,
            "classes": self.classes,
            "notes": self.notes,
            "declares": self.declares_classes,
        }
        return Indexed(index_arrays(Names.of(self.names), self.labels) | dict(self.arrays), about)


class _Stamp(NamedTuple):
    device: int
    changed: int


def _stamps(paths: list[str]) -> list[_Stamp | None]:
    """The change time, as tar and rsync put an old modification time back. None for what is not there."""

    def stamp(path: str) -> _Stamp | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return _Stamp(status.st_dev, status.st_ctime_ns)

    return list(map(stamp, paths))


def _change_times(stamps: list[_Stamp | None]) -> list[int | None]:
    """Without the devices, whose numbers differ between the nodes that share a folder."""
    return [None if stamp is None else stamp.changed for stamp in stamps]


def _file_system(path: str) -> str:
    real = os.path.join(os.path.realpath(path), "")
    mounts = [each for each in psutil.disk_partitions(all=True) if real.startswith(os.path.join(each.mountpoint, ""))]
    # Of two mounts in one place, the later one hides the earlier.
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""


def _would_show_a_change(paths: list[str], stamps: list[_Stamp | None], started: int) -> bool:
    present = {path: stamp for path, stamp in zip(paths, stamps, strict=True) if stamp}
    one_on_each_device = {stamp.device: path for path, stamp in present.items()}
    are_settled = all(0 < stamp.changed < started - SETTLED_NS for stamp in present.values())
    return are_settled and all(_file_system(path) in KEEP_CHANGE_TIMES for path in one_on_each_device.values())


def index_arrays(names: Names, labels: np.ndarray, groups: np.ndarray | None = None) -> dict[str, np.ndarray]:
    arrays = {"text": names.text, "ends": names.ends, "labels": labels}
    return arrays if groups is None else arrays | {"groups": groups}


def split_from_arrays(root: Path, arrays: dict[str, np.ndarray], classes: list[str]) -> Split:
    split = Split.whole(root, Names(arrays["text"], arrays["ends"]), arrays["labels"], classes)
    return dataclasses.replace(split, stored_groups=arrays.get("groups"))


def cache_file(purpose: str, root: Path | str, kind: str) -> Path:
    key = hashlib.sha256(os.fsencode(f"{INDEX_VERSION}\0{root}\0{kind}")).hexdigest()[:24]
    return cache_dir() / f"{purpose}-{key}.safetensors"


def read_cached(file: Path) -> Indexed:
    """The arrays, and what is said about them. Both are empty if the file is missing or damaged."""
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            return Indexed(
                {key: stored.get_tensor(key) for key in stored.keys()}, json.loads(stored.metadata()["about"])
            )
    except (OSError, ValueError, safetensors.SafetensorError):
        return Indexed({}, {})


def write_cached(file: Path, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> None:
    with atomic_write(file) as output:
        output.write(safetensors.numpy.save(arrays, {"about": json.dumps(about)}))


def cached(
    root: Path, kind: str, build: Callable[[], Indexed], made_of: str = "", is_whole: Callable[[], bool] = lambda: True
) -> Indexed:
    """What `build` gives: from the cache folder, unless one of its sources has changed, or `made_of` has."""
    file = cache_file("index", root, kind)
    with one_at_a_time(file.stem):
        arrays, about = read_cached(file)
        is_current = about.get("made_of") == made_of and _change_times(_stamps(about["sources"])) == about["stamps"]
        if not (is_current and is_whole()):
            started = time.time_ns()
            arrays, about = build()
            stamps = _stamps(about["sources"])
            about |= {"stamps": _change_times(stamps), "made_of": made_of, "kind": kind}
            if _would_show_a_change(about["sources"], stamps, started):
                about["version"] = str(started)
                write_cached(file, arrays, about)
    return Indexed(arrays, about)


def split_from_index(root: Path, indexed: Indexed) -> Split:
    arrays, about = indexed
    split = split_from_arrays(root, arrays, about["classes"])
    return dataclasses.replace(
        split,
        kind=about["kind"],
        version=about.get("version"),
        notes=tuple(about["notes"]),
        declares_classes=about["declares"],
    )


# Learn what each image of a split holds, once, and keep that in the index.


STAMPS_AT_START = 4096  # Any other file's stamp is checked when it is read.
IMAGES_PER_TASK = 256
SURVEYED_IMAGES = 256


def stored_digest(stored: StoredImage) -> int:
    return digest_of(stored if isinstance(stored, bytes) else np.ascontiguousarray(stored).data)


def _examine(split: Split, row: int) -> tuple[int, Extent] | None:
    try:
        stored = split.read(row)
    except UnreadableImageError:
        return None
    return None if isinstance(stored, bytes) and not stored else (stored_digest(stored), extent_of(stored))


def _extent(split: Split, index: int) -> Extent:
    try:
        return extent_of(split.read(index))
    except UnreadableImageError:
        return Extent()


def _examine_rows(split: Split, rows: np.ndarray, contents: Contents) -> list[int]:
    """Fill these rows of `contents` in. Returns those that could not be read."""
    unread = []
    found = map_in_workers(lambda number: _examine(split, rows[number]), len(rows), IMAGES_PER_TASK)
    shown = tqdm(found, "Reading each image once", len(rows), leave=False, delay=2, disable=not sys.stderr.isatty())
    for row, facts in zip(rows, shown, strict=True):
        if facts is None:  # Such files are not copies of each other.
            unread.append(row)
            facts = digest_of(os.fsencode(f"unread {split.path(row)}")), Extent()
        contents.digests[row], contents.extents[row] = facts
    return unread


def _blank(count: int) -> Contents:
    return Contents(np.zeros(count, np.int64), np.zeros((count, len(Extent._fields)), np.float32))


def _stamp_reader(split: Split) -> Callable[[int], int]:
    settled = time.time_ns() - SETTLED_NS

    def stamp(row: int) -> int:
        try:
            status = os.stat(path := split.path(row))
        except OSError:
            return MISSING
        return stamp_of(path, status) if status.st_ctime_ns < settled else NO_STAMP

    return stamp


def _are_current(split: Split, stamps: np.ndarray) -> bool:
    sample = np.linspace(0, len(split) - 1, min(len(split), STAMPS_AT_START)).astype(int)
    rows, stamp = np.union1d(sample, np.flatnonzero(stamps == MISSING)).tolist(), _stamp_reader(split)
    return NO_STAMP not in stamps and [stamp(row) for row in rows] == stamps[rows].tolist()


def _examine_changed_files(split: Split, kept: dict[str, np.ndarray] | None) -> dict[str, np.ndarray]:
    stamps = np.fromiter(map_in_workers(_stamp_reader(split), len(split), STAMPS_AT_START), np.int64, len(split))
    contents, is_known = _blank(len(split)), np.zeros(len(split), bool)
    if kept:
        _, rows, old_rows = np.intersect1d(stamps, kept["stamps"], return_indices=True)
        contents.digests[rows], contents.extents[rows] = kept["digests"][old_rows], kept["extents"][old_rows]
        is_known[rows] = stamps[rows] > 0
    reader = FileReader(known_missing=stamps == MISSING)
    unread = _examine_rows(dataclasses.replace(split, files=reader), np.flatnonzero(~is_known), contents)
    stamps[unread] = np.minimum(stamps[unread], NO_STAMP)  # They may be readable next time.
    return {"stamps": stamps, **contents._asdict()}


def with_contents(split: Split) -> Split:
    """`split` is whole, as its source gave it. Only the images that the index does not know are read."""
    if split.contents is not None:
        return split
    file = cache_file("contents", split.root, split.kind)
    stale_mark = file.with_suffix(".stale")
    with one_at_a_time(file.stem):
        arrays, about = read_cached(file)
        is_current = split.version is not None and about.get("version") == split.version and not stale_mark.exists()
        if split.read_row is None and not (is_current and _are_current(split, arrays["stamps"])):
            stale_mark.unlink(missing_ok=True)
            arrays = _examine_changed_files(split, arrays)
            write_cached(file, arrays, {"version": split.version})
        elif not is_current:
            _examine_rows(split, split.rows, contents := _blank(len(split)))
            arrays = contents._asdict()
            if split.version is not None:
                write_cached(file, arrays, {"version": split.version})
    split = dataclasses.replace(split, contents=Contents(arrays["digests"], arrays["extents"]))
    if split.read_row is not None:
        return split
    indexed = IndexedFiles(arrays["stamps"], arrays["digests"], stale_mark)
    return dataclasses.replace(split, files=FileReader(arrays["stamps"] == MISSING, indexed))


def survey_extents(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Indices and their images' extents: of all images where those are known, else of a sample."""
    if split.contents is not None:
        return np.arange(len(split)), split.contents.extents[split.rows]
    indices = np.linspace(0, len(split) - 1, min(len(split), SURVEYED_IMAGES)).astype(int)
    return indices, np.array([_extent(split, index) for index in indices], np.float32)
