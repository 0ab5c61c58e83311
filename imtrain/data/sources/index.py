"""Remember a listing of images in the cache folder, for as long as what it was made from is unchanged."""

import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import safetensors.numpy

from imtrain.data.sources.split import Names, Split
from imtrain.system.files import atomic_write, cache_dir, one_at_a_time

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
