"""Zips and tars of ordinary folders. Each is looked at as a folder of its own name."""

import bisect
import dataclasses
import errno
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from imtrain.data.pipeline.decode import Unreadable
from imtrain.data.pipeline.workers import run_apart
from imtrain.data.sources.archives import Archives, Scan
from imtrain.data.sources.index import Indexed, Listing, cached, split_from_index
from imtrain.data.sources.split import Names, Split
from imtrain.data.sources.trees import Content, Tree
from imtrain.system.errors import UserError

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
                raise Unreadable(os.strerror(errno.ENOENT))
            return records.read(members[row])

        return dataclasses.replace(split_from_index(folder, indexed), read_row=read)
