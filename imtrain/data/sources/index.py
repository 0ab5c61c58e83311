"""Remember a listing of images in the cache folder, for as long as what it was made from is unchanged."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from imtrain.data.sources.split import Names, Split
from imtrain.system.files import atomic_write, cache_dir, one_at_a_time

INDEX_VERSION = 1
# A change within a file system's time resolution (two seconds on FAT) would leave the same stamp.
SETTLED_NS = 2 * 10**9


class Listing(NamedTuple):
    names: list[str]
    labels: np.ndarray
    classes: list[str]
    sources: list[str]
    """The folders and files whose change would change the listing."""


def _stamps(paths: list[str]) -> list[int]:
    # The change time, as tar and rsync put an old modification time back.
    try:
        return [os.stat(path).st_ctime_ns for path in paths]
    except OSError:
        return []


def index_arrays(names: Names, labels: np.ndarray) -> dict[str, np.ndarray]:
    return {"text": names.text, "ends": names.ends, "labels": labels}


def split_from_arrays(root: Path, arrays: dict[str, np.ndarray], classes: list[str]) -> Split:
    return Split.whole(root, Names(arrays["text"], arrays["ends"]), arrays["labels"], classes)


def _read_cached(file: Path, root: Path) -> Split | None:
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            about = json.loads(stored.metadata()["about"])
            if _stamps(about["sources"]) != about["stamps"]:
                return None
            return split_from_arrays(root, {key: stored.get_tensor(key) for key in stored.keys()}, about["classes"])
    except (OSError, safetensors.SafetensorError):
        return None


def cached_split(root: Path, kind: str, build: Callable[[], Listing]) -> Split:
    """What `build` lists below `root`: from the cache folder, unless one of the listing's sources has changed."""
    key = hashlib.sha256(os.fsencode(f"{INDEX_VERSION}\0{root}\0{kind}")).hexdigest()[:24]
    file = cache_dir() / f"index-{key}.safetensors"
    with one_at_a_time(file.stem):
        split = _read_cached(file, root)
        if split is not None:
            return split
        started = time.time_ns()
        listing = build()
        arrays = index_arrays(Names.of(listing.names), listing.labels)
        stamps = _stamps(listing.sources)
        if stamps and max(stamps) < started - SETTLED_NS:
            about = json.dumps({"sources": listing.sources, "stamps": stamps, "classes": listing.classes})
            with atomic_write(file) as output:
                output.write(safetensors.numpy.save(arrays, {"about": about}))
        return split_from_arrays(root, arrays, listing.classes)
