"""Learn what each image of a split holds, once, and keep that in the index."""

import dataclasses
import os
import sys
import time
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from imtrain.data.pipeline.decode import Unreadable
from imtrain.data.pipeline.opening import StoredImage
from imtrain.data.pipeline.ranges import Extent, extent_of
from imtrain.data.pipeline.workers import map_in_workers
from imtrain.data.sources import index
from imtrain.data.sources.files import MISSING, NO_STAMP, FileReader, IndexedFiles, digest_of, stamp_of
from imtrain.data.sources.split import Contents, Split
from imtrain.system.files import one_at_a_time

STAMPS_AT_START = 4096  # Any other file's stamp is checked when it is read.
IMAGES_PER_TASK = 256
SURVEYED_IMAGES = 256


def stored_digest(stored: StoredImage) -> int:
    return digest_of(stored if isinstance(stored, bytes) else np.ascontiguousarray(stored).data)


def _examine(split: Split, row: int) -> tuple[int, Extent] | None:
    try:
        stored = split.read(row)
    except Unreadable:
        return None
    return None if isinstance(stored, bytes) and not stored else (stored_digest(stored), extent_of(stored))


def _extent(split: Split, index: int) -> Extent:
    try:
        return extent_of(split.read(index))
    except Unreadable:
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
    settled = time.time_ns() - index.SETTLED_NS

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
    file = index.cache_file("contents", split.root, split.kind)
    stale_mark = file.with_suffix(".stale")
    with one_at_a_time(file.stem):
        arrays, about = index.read_cached(file)
        is_current = split.version is not None and about.get("version") == split.version and not stale_mark.exists()
        if split.read_row is None and not (is_current and _are_current(split, arrays["stamps"])):
            stale_mark.unlink(missing_ok=True)
            arrays = _examine_changed_files(split, arrays)
            index.write_cached(file, arrays, {"version": split.version})
        elif not is_current:
            _examine_rows(split, split.rows, contents := _blank(len(split)))
            arrays = contents._asdict()
            if split.version is not None:
                index.write_cached(file, arrays, {"version": split.version})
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
