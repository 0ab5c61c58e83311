"""Work out which kind of data the flags name, and where its splits are."""

import contextlib
import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from imtrain.config.options import COLUMN_FLAGS, PATH_FLAGS, Options
from imtrain.data.readers import builtin, pack
from imtrain.data.readers.archives import COLUMNAR, Archives, ArchiveTree
from imtrain.data.readers.folders import ARCHIVE_SUFFIXES, Tree, classes_of
from imtrain.data.readers.labels import NoLabelsError
from imtrain.data.readers.layouts import Layout, account_for_images, named_classes, step_in
from imtrain.data.readers.lists import read_list
from imtrain.data.readers.shards import find_shards, read_shards, shards_by_split
from imtrain.data.readers.split import (
    SPLITS,
    Reader,
    Source,
    Split,
    names_split,
    split_folder,
    split_list,
)
from imtrain.system.errors import UserError
from imtrain.system.files import cache_dir

# What a path holds: folders of images, the same in zips or tars, or shards.


ARCHIVE_DEPTH = 4


class DataRoot(NamedTuple):
    tree: Tree
    shards: list[Path]
    unopened: list[Path]
    """Archives that lie beside the data."""


def _archives_in(tree: Tree, folder: Path, depth: int) -> list[Path]:
    """Less what Hugging Face keeps beside a set that it has saved."""
    files = [file for file in tree.files(folder, ARCHIVE_SUFFIXES) if not file.match("cache-*.arrow")]
    deeper = [folder / name for name in tree.subfolders(folder) if depth and not tree.has_own_images(folder / name)]
    return [file for file in files if file not in tree.set_apart] + [
        file for each in deeper for file in _archives_in(tree, each, depth - 1)
    ]


def open_place(root: Path, opt: Options, flag: str) -> DataRoot:
    if not root.exists():
        raise UserError(f"there is no folder {root}. Check {flag}.")
    set_apart = [Path(folder) for folder in (opt.val_dir, opt.test_dir) if folder and Path(folder) != root]
    disk = Tree(root, opt.exclude or [], set_apart)
    if root.is_file():
        archives, has_folders, is_settled = [root] if root.name.lower().endswith(ARCHIVE_SUFFIXES) else [], False, False
    else:
        layout = Layout(disk, opt)
        has_list = any(split_list(opt, name) for name in SPLITS) and disk.holds_images(root)
        has_folders, is_settled = layout.has_folders, bool(layout.by_split) or has_list
        archives = _archives_in(disk, root, 0 if is_settled else ARCHIVE_DEPTH)
    of_files = [file for file in archives if file.suffix.lower() not in COLUMNAR]

    if not is_settled and (shards := find_shards(archives, opt)):
        if has_folders:
            raise UserError(f"{root} holds both {shards[0].name} and folders of images. Leave one out with --exclude.")
        return DataRoot(disk, shards, [file for file in of_files if file not in shards])
    if of_files and not (is_settled or has_folders):
        return DataRoot(ArchiveTree(Archives(of_files, root, opt, are_shards=False), disk.exclude, set_apart), [], [])
    if root.is_file():
        raise UserError(f"{root} is no folder or archive of images. Check {flag}. A table goes to --train_list.")
    return DataRoot(disk, [], of_files)


# Work out which kind of data the flags name, and where its splits are.


Parts = Callable[[], dict[str, Split]]
"""Reads a table or some shards, whose rows may belong to several splits."""


def find_source(opt: Options, only_scores: bool = False) -> Source:
    """A run that `only_scores` reads no more than it must to find its validation split."""
    if opt.dataset in builtin.TORCHVISION_CLASSES:
        read = partial(builtin.standard_split, opt.dataset, Path(opt.data_dir or cache_dir() / opt.dataset))
        return Source(partial(read, train=True), partial(read, train=False))
    if opt.dataset == "demo":
        return _Search(builtin.demo_folder(), opt, only_scores).source()
    if opt.data_dir is None:
        if not any(names_split(opt, name) for name in SPLITS):
            raise UserError("no data was named. Give --data_dir, or try --dataset demo.")
        return _Search(None, opt, only_scores).source()
    root = Path(opt.data_dir)
    if pack.is_pack(root):
        if given := [name for name in (*PATH_FLAGS, *COLUMN_FLAGS, "exclude") if getattr(opt, name)]:
            raise UserError(
                f"the pack {root} has its own splits and labels. Give --{given[0]} to imtrain.pack, not here."
            )
        stored, has_16_bit_scale = pack.read_pack(root)
        return Source(stored.get("train"), stored.get("val"), stored.get("test"), has_16_bit_scale=has_16_bit_scale)
    return _Search(root, opt, only_scores).source()


def _one_part(read: Parts, split: str) -> Split:
    """A validation list may call its rows test rows."""
    parts = read()
    return parts[split] if split in parts else list(parts.values())[-1]


class _Search:
    """What a flag names comes first, then what a table of training images states, then what the data folder holds."""

    def __init__(self, root: Path | None, opt: Options, only_scores: bool) -> None:
        self.opt, self.only_scores = opt, only_scores
        self.place = open_place(root, opt, "--data_dir") if root else None
        self.readers: dict[str, Reader] = {}
        self.train_classes: list[str] | None = None
        self.train_folder: Path | None = None
        self.has_columns = False
        self.notes: list[str] = []

    def _place_of(self, path: Path, flag: str) -> DataRoot:
        """The data folder's own where it can be, as --exclude counts from there."""
        if self.place and path.is_relative_to((tree := self.place.tree).root):
            if path == tree.root:
                return self.place
            if tree.has_folder(path) and tree.holds_images(path):
                return DataRoot(tree, [], [])
        return open_place(path, self.opt, flag)

    def _add_parts(self, read: Parts, split: str) -> None:
        self.has_columns, read = True, functools.cache(read)
        if split == "train" and not (self.only_scores and "val" in self.readers):
            self.readers = {name: partial(_one_part, read, name) for name in read()} | self.readers
        else:
            self.readers[split] = partial(_one_part, read, split)

    def _add_named(self, split: str) -> None:
        opt, file, folder = self.opt, split_list(self.opt, split), split_folder(self.opt, split)
        root = Path(folder or opt.data_dir or Path(file or "").parent)
        tree, shards, _ = self._place_of(root, f"--{split}_dir" if folder else f"--{split}_list")
        if file:
            self._add_parts(partial(read_list, Path(file), tree, root, opt, split), split)
        elif shards:
            self._add_parts(partial(read_shards, shards, root, opt, split), split)
        else:
            self.readers[split] = partial(named_classes, tree, root, split)
            if split == "train":
                self.train_folder = step_in(tree, root)
                self.train_classes = classes_of(tree.subfolders(self.train_folder))

    def _add_shards(self, shards: list[Path], root: Path) -> None:
        by_split = shards_by_split(shards, root)
        for split in (
            split for split in ("val", "test", "train") if split in by_split and not names_split(self.opt, split)
        ):
            read = functools.cache(partial(read_shards, by_split[split], root, self.opt, split))
            if split == "test" and not (self.only_scores and "val" in self.readers):
                with contextlib.suppress(NoLabelsError):
                    read()
                    self._add_parts(read, split)
                if split not in self.readers:
                    self.notes.append(
                        f"Not used: {by_split[split][0].name} and any other test shards, which have no labels."
                    )
            else:
                self._add_parts(read, split)

    def _add_folders(self, layout: Layout) -> None:
        if self.train_folder and layout.top.is_relative_to(self.train_folder):
            return  # Its folders have been declared to be classes.
        layout.train_folder, layout.classes = self.train_folder, self.train_classes
        self.readers = layout.readers(self.readers) | self.readers
        self.train_folder, self.train_classes = layout.train_folder, layout.classes
        self.has_columns |= layout.uses_table

    def _account(self, splits: list[Split]) -> list[str]:
        if self.place is None:
            return []
        is_scored = self.train_folder in [Path(split.root) for split in splits]
        skipped = [self.train_folder] if self.only_scores and self.train_folder and not is_scored else []
        return account_for_images(self.place.tree, splits, skipped, self.place.unopened) + self.notes

    def source(self) -> Source:
        for split in (name for name in reversed(SPLITS) if names_split(self.opt, name)):
            self._add_named(split)
        if self.place and self.place.shards:
            self._add_shards(self.place.shards, self.place.tree.root)
        elif self.place:
            self._add_folders(Layout(self.place.tree, self.opt))
        if not self.has_columns and (given := [name for name in COLUMN_FLAGS if getattr(self.opt, name)]):
            raise UserError(f"--{given[0]} needs a table or shards. Give --train_list, or drop the flag.")
        train, val, test = map(self.readers.get, SPLITS)
        if val is None and not (train and names_split(self.opt, "test")):  # Only a flag keeps a lone test split aside.
            val, test = test, None
        return Source(train, val, test, self.train_classes, account=self._account)
