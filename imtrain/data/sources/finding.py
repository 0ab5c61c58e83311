"""Find the file that a table's cell means."""

import functools
import os
from pathlib import Path

from imtrain.data.sources.split import is_number, normal_name, plain_number
from imtrain.data.sources.split_names import split_of
from imtrain.data.sources.trees import Tree, is_image_name


def _loose(name: str) -> str:
    """In any letter case, and without the extension."""
    folded = normal_name(name).casefold()
    return folded.rpartition(".")[0] if is_image_name(folded) else folded


def _closest(names: list[str], cell: str) -> list[str]:
    """An extension that is written must be right. Letter case counts only where it tells files apart."""
    if is_image_name(cell):
        names = [name for name in names if name.lower().endswith(cell[cell.rindex(".") :].lower())]
    if len(names) < 2:
        return names
    return [name for name in names if name.endswith(cell) or name.rpartition(".")[0].endswith(cell)] or names


@functools.lru_cache(4096)
def _split_of_folder(folder: str) -> str | None:
    return next(filter(None, map(split_of, folder.split("/"))), None)


def _split_of_file(name: str) -> str | None:
    return _split_of_folder(name.rpartition("/")[0])


class ImageFinder:
    """Knows every image below `root`, by its relative path."""

    def __init__(self, tree: Tree, root: Path) -> None:
        self.tree, self.root = tree, root
        self.visited: list[str] = []
        self.names = set(tree.all_images(root, self.visited))
        self.by_ending: dict[int, dict[str, list[str]]] = {}
        self.outside: dict[str, dict[str, list[str]]] = {}

    @functools.cached_property
    def by_number(self) -> dict[str, list[str]]:
        """A spreadsheet makes 7 of the id 0007."""
        found: dict[str, list[str]] = {}
        for stem, names in self._by_ending(1).items():
            if stem.isdecimal():
                found.setdefault(plain_number(stem), []).extend(names)
        return found

    @functools.cached_property
    def split_folders(self) -> set[str | None]:
        return set(map(_split_of_file, self.names))

    def _by_ending(self, parts: int) -> dict[str, list[str]]:
        """By the last so many parts of their paths, or with 0, by the whole."""
        if parts not in self.by_ending:
            found = self.by_ending[parts] = {}
            for name in self.names:
                found.setdefault(_loose("/".join(name.split("/")[-parts:])), []).append(name)
        return self.by_ending[parts]

    def _at(self, path: str) -> list[str]:
        return [path] if path in self.names else _closest(self._by_ending(0).get(_loose(path), []), path)

    def _outside(self, path: str) -> list[str]:
        folder, name = os.path.split(path)
        if folder not in self.outside:
            self.visited.append(real := os.path.join(self.root, folder))
            found = self.outside[folder] = {}
            for other in filter(is_image_name, os.listdir(real) if os.path.isdir(real) else []):
                found.setdefault(_loose(other), []).append(os.path.join(folder, other))
        return _closest(self.outside[folder].get(_loose(name), []), name)

    def _from_a_start(self, path: str, table_folder: str) -> list[str]:
        """`table_folder` is relative to the root."""
        if path.startswith(("/", "../")) and (found := self._outside(path)):
            return found
        starts = {path.lstrip("/"), os.path.normpath(f"{table_folder}/{path}") if table_folder != "." else path}
        inside = [name for start in starts if not start.startswith("../") for name in self._at(start.lstrip("/"))]
        outside = (name for start in starts if start.startswith("../") for name in self._outside(start))
        return sorted(set(inside)) or list(outside)

    def _anywhere(self, path: str) -> list[str]:
        parts = path.lstrip("/").split("/")
        if found := _closest(self._by_ending(len(parts)).get(_loose("/".join(parts)), []), "/".join(parts)):
            return found
        for start in range(1, len(parts)):  # It may start above the data, as on the machine that wrote it.
            if (start < len(parts) - 1 or parts[start - 1] == self.root.name) and (
                found := self._at("/".join(parts[start:]))
            ):
                return found
        return self.by_number.get(plain_number(path), []) if is_number(path) else []

    def find(self, cell: str, table_folder: str, split: str | None = None, keeps_to_split: bool = False) -> list[str]:
        """All the files that fit equally well. One in the folder of `split` goes before others.

        With `keeps_to_split`, a file in another split's folder is a namesake, and never the one that is meant.
        """
        if table_folder == "." and cell in self.names:
            return [cell]
        path = os.path.normpath(cell.replace("\\", "/")) if cell else ""
        if not (found := path and self._from_a_start(path, table_folder)):
            found = self._anywhere(path) if path else []
            if split and split in self.split_folders:
                own = [name for name in found if _split_of_file(name) == split]
                found = own or [name for name in found if not (keeps_to_split and _split_of_file(name))]
        return sorted([name for name in found if not self.is_excluded(name)] or found[:1])

    def is_excluded(self, name: str) -> bool:
        return bool(self.tree.exclude) and self.tree.is_excluded(os.path.join(self.root, name))
