"""Work out which kind of data the flags name, and where its splits are."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from imtrain.config.options import COLUMN_FLAGS, PATH_FLAGS, Options
from imtrain.data.readers import builtin, pack
from imtrain.data.readers.archives import COLUMNAR_SUFFIXES, ArchiveTree
from imtrain.data.readers.folders import ARCHIVE_SUFFIXES, Tree, folder_classes
from imtrain.data.readers.labels import NoLabelsError
from imtrain.data.readers.layouts import Layout, describe_unused, read_given_folder, skip_wrappers
from imtrain.data.readers.lists import read_list
from imtrain.data.readers.shards import find_shards, read_shards, shards_by_split
from imtrain.data.readers.split import SPLITS, Reader, Source, Split
from imtrain.system.errors import UserError
from imtrain.system.files import cache_dir

MAX_ARCHIVE_DEPTH = 4

TableReader = Callable[[], dict[str, Split]]
"""Reads a table or a set of shards, whose rows may belong to several splits."""


def find_source(opt: Options, evaluate_only: bool = False) -> Source:
    """Find the data set that the flags name. With `evaluate_only`, read only what locates the validation split."""
    if opt.dataset in builtin.TORCHVISION_CLASSES:
        read = partial(builtin.torchvision_split, opt.dataset, Path(opt.data_dir or cache_dir() / opt.dataset))
        return Source(partial(read, train=True), partial(read, train=False))
    if opt.dataset == "demo":
        return _SourceBuilder(builtin.demo_folder(), opt, evaluate_only).build()
    if opt.data_dir is None:
        if not any(getattr(opt, name) for name in PATH_FLAGS):
            raise UserError("no data was given. Pass --data_dir, or try --dataset demo.")
        return _SourceBuilder(None, opt, evaluate_only).build()
    root = Path(opt.data_dir)
    if pack.is_pack(root):
        if given := [name for name in (*PATH_FLAGS, *COLUMN_FLAGS, "exclude") if getattr(opt, name)]:
            raise UserError(
                f"the pack {root} has its own splits and labels. Pass --{given[0]} to imtrain.pack instead."
            )
        readers, has_16_bit_scale = pack.read_pack(root)
        return Source(readers.get("train"), readers.get("val"), readers.get("test"), has_16_bit_scale=has_16_bit_scale)
    return _SourceBuilder(root, opt, evaluate_only).build()


class _DataRoot(NamedTuple):
    """What a data path contains: a tree of images (on disk or in archives), or shards."""

    tree: Tree
    shards: list[Path]
    unopened: list[Path]
    """Archives next to the data, which are ignored."""


def _find_archives(tree: Tree, folder: Path, depth: int) -> list[Path]:
    # Hugging Face leaves cache files next to a saved data set.
    files = [file for file in tree.files(folder, ARCHIVE_SUFFIXES) if not file.match("cache-*.arrow")]
    found = [file for file in files if file not in tree.reserved]
    for name in tree.subfolders(folder) if depth else []:
        if not tree.has_loose_images(folder / name):
            found += _find_archives(tree, folder / name, depth - 1)
    return found


def _open_root(root: Path, opt: Options, flag: str) -> _DataRoot:
    if not root.exists():
        raise UserError(f"there is no folder {root}. Check {flag}.")
    reserved = [Path(folder) for folder in (opt.val_dir, opt.test_dir) if folder and Path(folder) != root]
    disk = Tree(root, opt.exclude or [], reserved)
    if root.is_file():
        archives = [root] if root.name.lower().endswith(ARCHIVE_SUFFIXES) else []
        is_unpacked = has_class_folders = False
    else:
        layout = Layout(disk, opt)
        is_unpacked = bool(layout.split_folders) or (any(layout.given_tables) and disk.has_images(root))
        has_class_folders = not is_unpacked and len(disk.image_folders(layout.top, 2)) == 2
        archives = _find_archives(disk, root, 0 if is_unpacked else MAX_ARCHIVE_DEPTH)
    zips_and_tars = [file for file in archives if file.suffix.lower() not in COLUMNAR_SUFFIXES]

    if not is_unpacked and (shards := find_shards(archives, opt)):
        if has_class_folders:
            raise UserError(f"{root} contains both {shards[0].name} and image folders. Skip one with --exclude.")
        return _DataRoot(disk, shards, [file for file in zips_and_tars if file not in shards])
    if zips_and_tars and not (is_unpacked or has_class_folders):
        return _DataRoot(ArchiveTree(zips_and_tars, root, disk.exclude, reserved), [], [])
    if root.is_file():
        raise UserError(f"{root} is not a folder or an archive of images. Check {flag}. Pass a table as --train_list.")
    return _DataRoot(disk, [], zips_and_tars)


def _read_one_split(read: TableReader, split: str) -> Split:
    """Read one split of a table. A --val_list may mark its rows as test rows, so the last split is the fallback."""
    splits = read()
    return splits[split] if split in splits else list(splits.values())[-1]


class _SourceBuilder:
    """Collects a reader per split. Flags come first, then the training table's split column, then the data folder."""

    def __init__(self, root: Path | None, opt: Options, evaluate_only: bool) -> None:
        self.opt, self.evaluate_only = opt, evaluate_only
        self.data = _open_root(root, opt, "--data_dir") if root else None
        paths = {split: (getattr(opt, f"{split}_dir"), getattr(opt, f"{split}_list")) for split in SPLITS}
        self.given = {split: folder_and_table for split, folder_and_table in paths.items() if any(folder_and_table)}
        self.readers: dict[str, Reader] = {}
        self.train_folder: Path | None = None
        self.train_classes: list[str] | None = None
        self.uses_table = False
        self.notes: list[str] = []

    def build(self) -> Source:
        for split, (folder, table) in reversed(self.given.items()):
            self._add_given(split, folder, table)
        if self.data and self.data.shards:
            self._add_shards(self.data.shards, self.data.tree.root)
        elif self.data:
            self._add_folders(Layout(self.data.tree, self.opt))
        if not self.uses_table and (flags := [name for name in COLUMN_FLAGS if getattr(self.opt, name)]):
            raise UserError(f"--{flags[0]} needs a table or shards. Pass --train_list, or drop the flag.")
        train, val, test = map(self.readers.get, SPLITS)
        if val is None and not (train and "test" in self.given):  # A test split from a flag stays a test split.
            val, test = test, None
        return Source(train, val, test, self.train_classes, describe_unused=self._describe_unused)

    @property
    def _has_all_needed(self) -> bool:
        return self.evaluate_only and "val" in self.readers

    def _root_for(self, path: Path, flag: str) -> _DataRoot:
        """Use the data folder's tree where possible, because --exclude patterns are relative to it."""
        if self.data and path.is_relative_to((tree := self.data.tree).root):
            if path == tree.root:
                return self.data
            if tree.has_folder(path) and tree.has_images(path):
                return _DataRoot(tree, [], [])
        return _open_root(path, self.opt, flag)

    def _add_table(self, read: TableReader, split: str) -> None:
        self.uses_table, read = True, cache(read)
        if split == "train" and not self._has_all_needed:  # Its split column may supply the other splits.
            self.readers = {name: partial(_read_one_split, read, name) for name in read()} | self.readers
        else:
            self.readers[split] = partial(_read_one_split, read, split)

    def _add_given(self, split: str, folder: str | None, table: str | None) -> None:
        root = Path(folder or self.opt.data_dir or Path(table or "").parent)
        tree, shards, _ = self._root_for(root, f"--{split}_dir" if folder else f"--{split}_list")
        if table:
            self._add_table(partial(read_list, Path(table), tree, root, self.opt, split), split)
        elif shards:
            self._add_table(partial(read_shards, shards, root, self.opt, split), split)
        else:
            self.readers[split] = partial(read_given_folder, tree, root, split)
            if split == "train":
                self.train_folder = skip_wrappers(tree, root)
                self.train_classes = folder_classes(tree, self.train_folder)

    def _add_shards(self, shards: list[Path], root: Path) -> None:
        by_split = shards_by_split(shards, root)
        for split in "val", "test", "train":
            if split not in by_split or split in self.given:
                continue
            read = cache(partial(read_shards, by_split[split], root, self.opt, split))
            if split == "test" and not self._has_all_needed:
                try:
                    read()
                except NoLabelsError:
                    name = by_split[split][0].name
                    self.notes.append(f"Not used: {name} and any other test shards, which have no labels.")
                    continue
            self._add_table(read, split)

    def _add_folders(self, layout: Layout) -> None:
        if self.train_folder and layout.top.is_relative_to(self.train_folder):
            return  # --train_dir has declared these folders to be classes.
        layout.train_folder, layout.train_classes = self.train_folder, self.train_classes
        self.readers = layout.readers(self.readers) | self.readers
        self.train_folder, self.train_classes = layout.train_folder, layout.train_classes
        self.uses_table |= layout.uses_table

    def _describe_unused(self, splits: list[Split]) -> list[str]:
        if self.data is None:
            return []
        is_evaluated = self.train_folder in [Path(split.root) for split in splits]
        skipped = [self.train_folder] if self.evaluate_only and self.train_folder and not is_evaluated else []
        return describe_unused(self.data.tree, splits, skipped, self.data.unopened) + self.notes
