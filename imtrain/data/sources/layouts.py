"""Work out which kind of data the flags name, and where its splits are."""

import contextlib
import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path

from imtrain.data.sources import builtin, pack
from imtrain.data.sources.accounting import account_for_images
from imtrain.data.sources.columns import NoLabels
from imtrain.data.sources.flags import COLUMN_FLAGS, PLACE_FLAGS, SourceFlags
from imtrain.data.sources.folders import classes_of
from imtrain.data.sources.lists import read_list
from imtrain.data.sources.places import Place, open_place
from imtrain.data.sources.shards import read_shards, shards_by_split
from imtrain.data.sources.source import Reader, Source
from imtrain.data.sources.split import Split
from imtrain.data.sources.split_folders import Layout, named_classes, step_in
from imtrain.data.sources.split_names import SPLITS
from imtrain.system.errors import UserError
from imtrain.system.files import cache_dir

Parts = Callable[[], dict[str, Split]]
"""Reads a table or some shards, whose rows may belong to several splits."""


def find_source(flags: SourceFlags, only_scores: bool = False) -> Source:
    """A run that `only_scores` reads no more than it must to find its validation split."""
    if flags.dataset in builtin.TORCHVISION_CLASSES:
        read = partial(builtin.standard_split, flags.dataset, Path(flags.data_dir or cache_dir() / flags.dataset))
        return Source(partial(read, train=True), partial(read, train=False))
    if flags.dataset == "demo":
        return _Search(builtin.demo_folder(), flags, only_scores).source()
    if flags.data_dir is None:
        if not any(map(flags.names, SPLITS)):
            raise UserError("no data was named. Give --data_dir, or try --dataset demo.")
        return _Search(None, flags, only_scores).source()
    root = Path(flags.data_dir)
    if pack.is_pack(root):
        if given := [name for name in (*PLACE_FLAGS, *COLUMN_FLAGS, "exclude") if getattr(flags, name)]:
            raise UserError(
                f"the pack {root} has its own splits and labels. Give --{given[0]} to imtrain.pack, not here."
            )
        stored, has_16_bit_scale = pack.read_pack(root)
        return Source(stored.get("train"), stored.get("val"), stored.get("test"), has_16_bit_scale=has_16_bit_scale)
    return _Search(root, flags, only_scores).source()


def _one_part(read: Parts, split: str) -> Split:
    """A validation list may call its rows test rows."""
    parts = read()
    return parts[split] if split in parts else list(parts.values())[-1]


class _Search:
    """What a flag names comes first, then what a table of training images states, then what the data folder holds."""

    def __init__(self, root: Path | None, flags: SourceFlags, only_scores: bool) -> None:
        self.flags, self.only_scores = flags, only_scores
        self.place = open_place(root, flags, "--data_dir") if root else None
        self.readers: dict[str, Reader] = {}
        self.train_classes: list[str] | None = None
        self.train_folder: Path | None = None
        self.has_columns = False
        self.notes: list[str] = []

    def _place_of(self, path: Path, flag: str) -> Place:
        """The data folder's own where it can be, as --exclude counts from there."""
        if self.place and path.is_relative_to((tree := self.place.tree).root):
            if path == tree.root:
                return self.place
            if tree.has_folder(path) and tree.holds_images(path):
                return Place(tree, [], [])
        return open_place(path, self.flags, flag)

    def _add_parts(self, read: Parts, split: str) -> None:
        self.has_columns, read = True, functools.cache(read)
        if split == "train" and not (self.only_scores and "val" in self.readers):
            self.readers = {name: partial(_one_part, read, name) for name in read()} | self.readers
        else:
            self.readers[split] = partial(_one_part, read, split)

    def _add_named(self, split: str) -> None:
        flags, file, folder = self.flags, self.flags.list_of(split), self.flags.folder_of(split)
        root = Path(folder or flags.data_dir or Path(file or "").parent)
        tree, shards, _ = self._place_of(root, f"--{split}_dir" if folder else f"--{split}_list")
        if file:
            self._add_parts(partial(read_list, Path(file), tree, root, flags, split), split)
        elif shards:
            self._add_parts(partial(read_shards, shards, root, flags, split), split)
        else:
            self.readers[split] = partial(named_classes, tree, root, split)
            if split == "train":
                self.train_folder = step_in(tree, root)
                self.train_classes = classes_of(tree.subfolders(self.train_folder))

    def _add_shards(self, shards: list[Path], root: Path) -> None:
        by_split = shards_by_split(shards, root)
        for split in (split for split in ("val", "test", "train") if split in by_split and not self.flags.names(split)):
            read = functools.cache(partial(read_shards, by_split[split], root, self.flags, split))
            if split == "test" and not (self.only_scores and "val" in self.readers):
                with contextlib.suppress(NoLabels):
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
        for split in filter(self.flags.names, reversed(SPLITS)):
            self._add_named(split)
        if self.place and self.place.shards:
            self._add_shards(self.place.shards, self.place.tree.root)
        elif self.place:
            self._add_folders(Layout(self.place.tree, self.flags))
        if not self.has_columns and (given := [name for name in COLUMN_FLAGS if getattr(self.flags, name)]):
            raise UserError(f"--{given[0]} needs a table or shards. Give --train_list, or drop the flag.")
        train, val, test = map(self.readers.get, SPLITS)
        if val is None and not (train and self.flags.names("test")):  # Only a flag keeps a lone test split aside.
            val, test = test, None
        return Source(train, val, test, self.train_classes, account=self._account)
