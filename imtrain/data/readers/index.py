"""The index in the cache folder. It keeps each split's file list and content hashes, so that later starts are fast."""

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import safetensors.numpy
from tqdm import tqdm

from imtrain.data.decode import UnreadableImageError
from imtrain.data.pixel_range import Extent, extent_of
from imtrain.data.readers.split import MISSING, NO_STAMP, Contents, FileReader, Names, Split, content_digest, file_stamp
from imtrain.data.workers import map_in_workers
from imtrain.system.files import atomic_write, cache_dir, cache_lock

INDEX_VERSION = 3
# The stamp of a younger file is not trusted: a second change within the clock's resolution would not alter it.
SETTLED_NS = 2 * 10**9
# These update a folder's change time whenever its entries change. Object stores, FAT and many FUSE mounts do not.
RELIABLE_FILE_SYSTEMS = frozenset(
    "ext2 ext3 ext4 xfs btrfs zfs f2fs bcachefs tmpfs overlay nfs nfs4 lustre gpfs beegfs ceph wekafs apfs".split()
)
STAMPS_AT_START = 4096  # The stamps of all other files are checked when the files are read.
IMAGES_PER_TASK = 256


class IndexEntry(NamedTuple):
    """The content of one index file."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    def to_split(self, root: Path) -> Split:
        return dataclasses.replace(
            split_from_arrays(root, self.arrays, self.metadata["classes"]),
            kind=self.metadata["kind"],
            version=self.metadata.get("version"),
            notes=tuple(self.metadata["notes"]),
            declares_classes=self.metadata["declares"],
        )


class Listing(NamedTuple):
    """The images and labels that a scan of folders or a table has found."""

    names: list[str]
    labels: np.ndarray
    classes: list[str]
    sources: list[str]
    """The folders and files that the listing depends on."""
    arrays: Mapping[str, np.ndarray] = {}
    """Further values per image, such as `groups`."""
    notes: tuple[str, ...] = ()
    declares_classes: bool = False

    def to_entry(self) -> IndexEntry:
        metadata = {
            "sources": self.sources,
            "classes": self.classes,
            "notes": self.notes,
            "declares": self.declares_classes,
        }
        names = Names.of(self.names)
        return IndexEntry({"text": names.text, "ends": names.ends, "labels": self.labels, **self.arrays}, metadata)


def split_from_arrays(root: Path, arrays: dict[str, np.ndarray], classes: list[str]) -> Split:
    split = Split.whole(root, Names(arrays["text"], arrays["ends"]), arrays["labels"], classes)
    return dataclasses.replace(split, stored_groups=arrays.get("groups"))


def progress_bar[T](items: Iterable[T], title: str, total: int | None, unit: str) -> Iterable[T]:
    """Show the progress of a slow scan, on a terminal only."""
    is_shown = total != 1 and sys.stderr.isatty()
    return tqdm(items, title, total, leave=False, delay=1, unit=f" {unit}", disable=not is_shown)


def cache_file(purpose: str, root: Path | str, kind: str) -> Path:
    key = hashlib.sha256(os.fsencode(f"{INDEX_VERSION}\0{root}\0{kind}")).hexdigest()[:24]
    return cache_dir() / f"{purpose}-{key}.safetensors"


def _read_entry(file: Path) -> IndexEntry:
    """Read an index file. A missing or damaged one gives an empty entry."""
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            arrays = {key: stored.get_tensor(key) for key in stored.keys()}
            return IndexEntry(arrays, json.loads(stored.metadata()["about"]))
    except (OSError, ValueError, safetensors.SafetensorError):
        return IndexEntry({}, {})


def _write_entry(file: Path, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
    with atomic_write(file) as output:
        output.write(safetensors.numpy.save(arrays, {"about": json.dumps(metadata)}))


def _stamp(path: str, changed_before: float = float("inf")) -> int:
    """The file's stamp. It is MISSING if there is no file, and NO_STAMP if the file changed too recently."""
    try:
        status = os.stat(path)
    except OSError:
        return MISSING
    return file_stamp(path, status) if status.st_ctime_ns < changed_before else NO_STAMP


def _file_system(path: str) -> str:
    real = os.path.join(os.path.realpath(path), "")
    mounts = [each for each in psutil.disk_partitions(all=True) if real.startswith(os.path.join(each.mountpoint, ""))]
    # Of two mounts at the same point, the later one hides the earlier.
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""


def _keep_change_times(paths: list[str]) -> bool:
    """Whether the file systems of these paths record changes reliably."""
    path_on_device = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if status.st_ctime_ns <= 0:
                return False
            path_on_device[status.st_dev] = path
    return all(_file_system(path) in RELIABLE_FILE_SYSTEMS for path in path_on_device.values())


def cached_entry(
    root: Path,
    kind: str,
    build: Callable[[], IndexEntry],
    depends_on: str = "",
    is_valid: Callable[[], bool] | None = None,
) -> IndexEntry:
    """Return the cached result of `build`. It is rebuilt if its sources or `depends_on` change, or `is_valid` fails."""
    file = cache_file("index", root, kind)
    with cache_lock(file.stem):
        arrays, metadata = entry = _read_entry(file)
        if metadata.get("depends_on") == depends_on and list(map(_stamp, metadata["sources"])) == metadata["stamps"]:
            if is_valid is None or is_valid():
                return entry
        started = time.time_ns()
        arrays, metadata = build()
        stamps = [_stamp(path, started - SETTLED_NS) for path in metadata["sources"]]
        metadata |= {"stamps": stamps, "depends_on": depends_on, "kind": kind}
        if NO_STAMP not in stamps and _keep_change_times(metadata["sources"]):
            metadata["version"] = str(started)
            _write_entry(file, arrays, metadata)
        return IndexEntry(arrays, metadata)


def _examine_image(split: Split, row: int) -> tuple[int, Extent] | None:
    """The image's digest and range of values, or None if it cannot be read."""
    try:
        stored = split.read(row)
    except UnreadableImageError:
        return None
    content = stored if isinstance(stored, bytes) else np.ascontiguousarray(stored).data
    return (content_digest(content), extent_of(stored)) if len(content) else None


def _examine_images(split: Split, rows: np.ndarray, contents: Contents) -> list[int]:
    """Fill in these rows of `contents`, and return the rows that could not be read."""
    unreadable = []
    results = map_in_workers(lambda number: _examine_image(split, rows[number]), len(rows), IMAGES_PER_TASK)
    for row, result in zip(rows, progress_bar(results, "Indexing", len(rows), "images"), strict=True):
        if result is None:
            unreadable.append(row)
            # Hash the path, so that unreadable files do not count as duplicates of each other.
            result = content_digest(os.fsencode(f"unread {split.path(row)}")), Extent()
        contents.digests[row], contents.extents[row] = result
    return unreadable


def _empty_contents(count: int) -> Contents:
    return Contents(np.zeros(count, np.int64), np.zeros((count, len(Extent._fields)), np.float32))


def _stamps_match(split: Split, stamps: np.ndarray) -> bool:
    """Compare the stamps of a sample of the files, and of all files that were missing."""
    sample = np.linspace(0, len(split) - 1, min(len(split), STAMPS_AT_START)).astype(int)
    rows = np.union1d(sample, np.flatnonzero(stamps == MISSING)).tolist()
    return NO_STAMP not in stamps and [_stamp(split.path(row)) for row in rows] == stamps[rows].tolist()


def _examine_changed_files(split: Split, cached: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The stamps and contents of all files. Only those whose stamps are not in `cached` are read."""
    settled = time.time_ns() - SETTLED_NS
    found = map_in_workers(lambda row: _stamp(split.path(row), settled), len(split), STAMPS_AT_START)
    stamps = np.fromiter(found, np.int64, len(split))
    contents, is_known = _empty_contents(len(split)), np.zeros(len(split), bool)
    if cached:
        _, rows, old_rows = np.intersect1d(stamps, cached["stamps"], return_indices=True)
        contents.digests[rows], contents.extents[rows] = cached["digests"][old_rows], cached["extents"][old_rows]
        is_known[rows] = stamps[rows] > 0
    split = dataclasses.replace(split, files=FileReader(stamps))
    unreadable = _examine_images(split, np.flatnonzero(~is_known), contents)
    stamps[unreadable] = np.minimum(stamps[unreadable], NO_STAMP)  # They may be readable next time.
    return {"stamps": stamps, **contents._asdict()}


def with_contents(split: Split) -> Split:
    """Add `contents` to a split that is not a subset. Only images that are not in the index are read."""
    if split.contents is not None:
        return split
    file = cache_file("contents", split.root, split.kind)
    stale_marker = file.with_suffix(".stale")
    with cache_lock(file.stem):
        arrays, metadata = _read_entry(file)
        is_current = split.version is not None and metadata.get("version") == split.version
        if split.read_row is None:
            if not is_current or stale_marker.exists() or not _stamps_match(split, arrays["stamps"]):
                stale_marker.unlink(missing_ok=True)
                arrays = _examine_changed_files(split, arrays)
                _write_entry(file, arrays, {"version": split.version})
            split = dataclasses.replace(split, files=FileReader(arrays["stamps"], arrays["digests"], stale_marker))
        elif not is_current:
            contents = _empty_contents(len(split))
            _examine_images(split, split.rows, contents)
            arrays = contents._asdict()
            if split.version is not None:
                _write_entry(file, arrays, {"version": split.version})
    return dataclasses.replace(split, contents=Contents(arrays["digests"], arrays["extents"]))
