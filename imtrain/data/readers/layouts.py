"""Work out which folders are splits and which are classes, and report the images that no split uses."""

import os
import re
import time
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from imtrain.config.options import Options, data_options
from imtrain.data.readers.folders import (
    FOLDERS_KIND,
    GENERIC_FOLDERS,
    TABLE_SUFFIXES,
    Tree,
    check_folders_are_classes,
    class_folders,
    folder_classes,
    is_class_folders,
    list_class_folders,
)
from imtrain.data.readers.index import Listing
from imtrain.data.readers.labels import NoLabelsError
from imtrain.data.readers.lists import ImageFinder, list_table, read_list
from imtrain.data.readers.split import SPLITS, Reader, Split, class_key, is_split_name, split_of
from imtrain.data.readers.tables import NotAnImageTableError
from imtrain.system.errors import UserError, join_first_few

KAGGLE_LABELS, KAGGLE_DEPTH = "LOC_val_solution.csv", 4  # It is four levels above ILSVRC/Data/CLS-LOC/val.
METADATA_STEM = "metadata"  # Hugging Face's name for the table inside a split's folder.
NOT_LABELS = re.compile(r"sample|submission|readme|licen[cs]e", re.IGNORECASE)
MAX_TABLES_TRIED = 10
MAX_FOLDERS_SHOWN = 8


def skip_wrappers(tree: Tree, folder: Path, class_keys: Collection[str] = ()) -> Path:
    """Descend through the single folders that unpacking an archive leaves, to one that has several subfolders."""
    inner = folder
    while len(children := tree.image_folders(inner, 2)) == 1 and class_key(children[0]) not in class_keys:
        if folder == tree.root and is_split_name(children[0]):
            break
        inner /= children[0]
    return inner if children else folder


def _tables_near(tree: Tree, folder: Path) -> list[Path]:
    """The possible label tables in a folder and its parents, up to the data folder."""
    folders = [each for each in (folder, *folder.parents) if each.is_relative_to(tree.root)]
    tables = [file for each in folders for file in tree.files(each, TABLE_SUFFIXES) if not NOT_LABELS.search(file.name)]
    return sorted(tables, key=lambda file: file.suffix == ".txt")


def _raise_unlabelled(tree: Tree, folder: Path, split: str) -> Split:
    """The reader of a split that has no labels. It fails only if the run needs that split."""
    if not tree.has_images(folder):
        raise UserError(f"there are no images in {folder}. Point --data_dir at a folder of class folders.")
    tables = [file.name for file in _tables_near(tree, folder) if split_of(file.stem) in (split, None)]
    candidates = f" ({join_first_few(tables, 3)}?)" if tables else ""
    raise UserError(
        f"{folder} has images but no class folders. Pass a table of labels as --{split}_list{candidates}, "
        "or move each image into a folder named after its class."
    )


def read_given_folder(tree: Tree, folder: Path, split: str) -> Split:
    """Read --train_dir, --val_dir or --test_dir, whose subfolders are the classes."""
    inner = skip_wrappers(tree, folder)
    return class_folders(tree, inner) if tree.image_folders(inner, 1) else _raise_unlabelled(tree, folder, split)


def _contradicts_folders(file: Path, finder: ImageFinder, num_images: int) -> bool:
    """Whether a table gives the images other classes than their folders do, or divides them into splits."""
    try:
        listing = list_table(file, finder, data_options(), "train")
    except (NotAnImageTableError, NoLabelsError):
        return False
    except UserError:
        return True
    split = split_of(file.stem)
    lists_a_subset = split in ("val", "test") or (split and len(listing.names) < 0.95 * num_images)
    pairs = {(name.partition("/")[0], label) for name, label in zip(listing.names, listing.labels, strict=True)}
    is_one_to_one = all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
    return bool(listing.arrays["splits"].any() or lists_a_subset or not is_one_to_one)


class Layout:
    """Finds the splits in a data folder. `train_folder` is the folder of training classes, once that is known."""

    def __init__(self, tree: Tree, opt: Options) -> None:
        self.tree, self.opt = tree, opt
        self.given_tables = [opt.train_list, opt.val_list, opt.test_list]
        self.top = skip_wrappers(tree, tree.root)
        self.split_folders = self._find_split_folders()
        self.train_folder: Path | None = None
        self.train_classes: list[str] | None = None
        self.uses_table = False

    def readers(self, given: Collection[str]) -> dict[str, Reader]:
        """A reader for each split that is not among those `given` by flags."""
        if self.split_folders or "train" in given:
            found = {split: self._split_reader(split) for split in self.split_folders if split not in given}
            if self.train_classes and not {"train", "val"} <= set(given):
                self._check_no_further_split()
        elif self._has_subfolders(self.top):
            found = {"train": self._class_folder_reader(self.top, "train")}
        else:
            found = {} if given else {"train": self._loose_image_reader(self.top, "train")}
        return {split: reader for split, reader in found.items() if reader}

    def _has_subfolders(self, folder: Path) -> bool:
        return bool(self.tree.image_folders(folder, 1))

    def _find_split_folders(self) -> dict[str, list[Path]]:
        """The candidates for each split. Among other folders of loose images, `train` and `test_tube` are classes."""
        tree, top = self.tree, self.top
        named = {top / n: split for n in tree.subfolders(top) if (split := split_of(n)) and tree.has_images(top / n)}
        named |= {folder: "train" for folder in named if str(folder) == self.opt.train_dir}
        exact = {folder: split for folder, split in named.items() if is_split_name(folder.name)}
        has_others = len(tree.image_folders(top, len(named) + 1)) > len(named)
        are_splits = (
            any(map(self._has_subfolders, exact))
            or ("train" in exact.values() and len(set(exact.values())) > 1)
            or len({split for folder, split in named.items() if self._has_subfolders(folder)}) > 1
            or (not has_others and (len(named) == 1 or len(set(named.values())) > 1))
        )
        found = {split: [folder for folder in named if named[folder] == split] for split in SPLITS}
        return {split: folders for split, folders in found.items() if folders and are_splits}

    def _split_reader(self, split: str) -> Reader | None:
        folders = self.split_folders[split]
        roots = {folder: root for folder in folders if (root := self._class_root(folder))}
        if len(roots) > 1:
            names = " and ".join(folder.name for folder in roots)
            raise UserError(f"{self.top} contains both {names}. Choose one with --{split}_dir.")
        if roots:
            return self._class_folder_reader(roots.popitem()[1], split)
        return self._loose_image_reader(min(folders, key=lambda folder: len(folder.name)), split)

    def _class_root(self, folder: Path) -> Path | None:
        """The parent of a split's class folders. A single folder such as test/images or test/unknown is not a class."""
        keys = set(map(class_key, self.train_classes or []))
        inner = skip_wrappers(self.tree, folder, keys)
        children = self.tree.image_folders(inner, 2)
        if len(children) == 1 and class_key(children[0]) not in keys:
            if keys or children[0].lower() in (*GENERIC_FOLDERS, "unknown") or split_of(children[0]):
                return None
        return inner if children else None

    def _class_folder_reader(self, root: Path, split: str) -> Reader:
        def build() -> Listing:
            listing = list_class_folders(self.tree, root)
            if split == "train":
                self._check_tables_agree(listing, root)
                check_folders_are_classes(listing.names, root)
            return listing

        if split == "train":
            self.train_folder, self.train_classes = root, folder_classes(self.tree, root)
        kind = f"{FOLDERS_KIND} found {split} {self.given_tables}"
        return lambda: self.tree.split(root, self.tree.index(root, kind, build))

    def _other_tables(self, folder: Path) -> list[Path]:
        """The tables near a folder that no flag names."""
        return [file for file in _tables_near(self.tree, folder) if str(file) not in self.given_tables]

    def _competing_tables(self, root: Path) -> list[Path]:
        """The tables that may label or divide the class folders in `root`, with training tables first."""
        tables = self._other_tables(root)
        if self.split_folders:
            return [file for file in tables if split_of(file.stem) == "train"]
        parents = [each for each in root.parents if each.is_relative_to(self.tree.root)]
        for folder in (parent / name for parent in parents for name in self.tree.subfolders(parent)):
            if not root.is_relative_to(folder):  # A neighbour, as for meta/test.txt.
                tables += [file for file in self._other_tables(folder) if split_of(file.stem) and file not in tables]
        return sorted(tables, key=lambda file: split_of(file.stem) != "train")

    def _check_tables_agree(self, listing: Listing, root: Path) -> None:
        tables = self._competing_tables(root)[:MAX_TABLES_TRIED]
        # The check is cached with the listing, so a new or changed table must invalidate it.
        listing.sources.extend(map(str, {self.tree.root, *tables, *(file.parent for file in tables)}))
        if not tables:
            return
        finder = ImageFinder(self.tree, root)
        for file in tables:
            if _contradicts_folders(file, finder, len(listing.names)):
                raise UserError(
                    f"{file} lists these images, so their folders may not be their classes and splits. Pass it as "
                    f"--{split_of(file.stem) or 'train'}_list, and likewise any other split's table. "
                    f"To use the folders, pass {root} as --train_dir."
                )

    def _has_labels(self, file: Path, folder: Path, split: str) -> bool:
        try:
            return bool(read_list(file, self.tree, folder, self.opt, split))
        except NoLabelsError:
            return False
        except UserError:  # A competition's test.csv has all kinds of columns, but no labels.
            return split == "val" or file.parent == folder

    def _loose_image_reader(self, folder: Path, split: str) -> Reader | None:
        """A reader for images that are not in class folders, or None if they are unlabelled and can be skipped.

        Only a table with a conventional name is used without a flag.
        """
        tables = self._other_tables(folder)
        standard = [file for file in tables if file.parent == folder and file.stem.lower() == METADATA_STEM]
        if split == "val":
            standard += filter(Path.exists, (parent / KAGGLE_LABELS for parent in folder.parents[:KAGGLE_DEPTH]))
        if standard and (split == "train" or self._has_labels(standard[0], folder, split)):
            self.uses_table = True
            return lambda: next(iter(read_list(standard[0], self.tree, folder, self.opt, split).values()))
        tables = [file for file in tables if file.parent == folder or split_of(file.stem) == split][:MAX_TABLES_TRIED]
        if split != "train" and (found := [file for file in tables if self._has_labels(file, folder, split)]):
            raise UserError(
                f"{found[0]} may contain the labels of {folder}. Pass it as --{split}_list, "
                f"or skip the folder with --exclude '{folder.relative_to(self.tree.root)}'."
            )
        is_needed = not self.opt.train_list and (split != "test" or len(self.split_folders) == 1)
        return partial(_raise_unlabelled, self.tree, folder, split) if is_needed else None

    def _check_no_further_split(self) -> None:
        keys = set(map(class_key, self.train_classes or []))
        taken = [folder for folders in self.split_folders.values() for folder in folders]
        for folder in (self.top / name for name in self.tree.subfolders(self.top)):
            if folder in taken or (self.train_folder and self.train_folder.is_relative_to(folder)):
                continue
            if keys & set(map(class_key, self.tree.image_folders(skip_wrappers(self.tree, folder, keys)))):
                raise UserError(
                    f"{folder} contains the training classes, so it looks like a split. Pass it as --val_dir or "
                    f"--test_dir, or skip it with --exclude '{folder.relative_to(self.tree.root)}'."
                )


def _unused_images(tree: Tree, splits: list[Split], skipped: list[Path], visited: list[str]) -> list[str]:
    """The paths of the images that are in no split."""
    # Every image in a class folder is used, so a million of them need not be listed again.
    class_roots = [] if tree.exclude else [Path(split.root) for split in splits if is_class_folders(split)]

    def candidates(folder: Path) -> list[str]:
        if folder in skipped:
            return []
        if not any(each.is_relative_to(folder) for each in (*class_roots, *skipped)):
            return [f"{folder}/{name}" for name in tree.all_images(folder, visited)]
        visited.append(str(folder))
        subfolders = tree.entries(folder).folders
        names = tree.all_images(folder, []) if tree.has_loose_images(folder) else []
        nested = [] if folder in class_roots else [path for name in subfolders for path in candidates(folder / name)]
        return [f"{folder}/{name}" for name in names if "/" not in name] + nested

    unused = set(candidates(tree.root))
    for split in splits:
        if unused and Path(split.root) not in class_roots:
            unused.difference_update(os.path.normpath(os.path.join(split.root, name)) for name in split.names)
    return sorted(unused)


def _check_exclude_matches(tree: Tree, unused: list[str]) -> None:
    others = [f"{folder / name}" for folder, each in tree.scanned.items() for name in (*each.folders, *each.files)]
    for pattern in tree.exclude:
        if not any(map(Tree(tree.root, [pattern]).is_excluded, (*unused, *others, *(f"{path}/" for path in others)))):
            raise UserError(f"--exclude {pattern!r} matches no image. Use a path in {tree.root}, with * for any text.")


def _summarise_folders(names: list[str]) -> list[str]:
    """Format relative folder paths for the summary. If there are many, their parents stand in for them."""
    for depth in range(max(name.count("/") for name in names), 0, -1):
        if len(names) > MAX_FOLDERS_SHOWN:
            names = sorted({"/".join(name.split("/")[:depth]) for name in names})
    shown, limit = ["the data folder itself" if name == "." else f"{name}/" for name in names], 3 * MAX_FOLDERS_SHOWN
    return shown if len(shown) <= limit else [*shown[:limit], f"and {len(shown) - limit:,} more folders"]


def _list_unused(tree: Tree, splits: list[Split], skipped: list[Path]) -> Listing:
    """An empty listing whose notes count the unused images, in a form that the index can cache."""
    visited: list[str] = []
    paths = _unused_images(tree, splits, skipped, visited)
    if not skipped:
        _check_exclude_matches(tree, paths)
    unlabelled = "they are not in a class folder" if all(map(is_class_folders, splits)) else "no table labels them"
    counts: dict[bool, Counter[str]] = {}
    for path in paths:
        counts.setdefault(tree.is_excluded(path), Counter())[os.path.dirname(path)] += 1
    lines = []
    for is_excluded, by_folder in counts.items():
        names = _summarise_folders([os.path.relpath(folder, tree.root) for folder in sorted(by_folder)])
        reason = "--exclude matches them" if is_excluded else unlabelled
        hint = " --test_list can label test images." if not is_excluded and "test" in map(split_of, names) else ""
        lines.append(f"Not used: {by_folder.total():,} images in {', '.join(names)}, because {reason}.{hint}")
    return Listing([], np.zeros(0, np.int32), [], visited, notes=tuple(lines))


def describe_unused(tree: Tree, splits: list[Split], skipped: list[Path], unopened: list[Path]) -> list[str]:
    """Summary lines about the data that no split uses. An evaluation passes the training folder as `skipped`."""
    kind = f"unused {[split.kind for split in splits]} {skipped}"
    versions = " ".join(split.version or str(time.time_ns()) for split in splits)
    lines = []
    if tree.has_folder(tree.root):
        lines += tree.index(tree.root, kind, lambda: _list_unused(tree, splits, skipped), versions).metadata["notes"]
    lines += [f"Not used: {folder}/, the training split." for folder in skipped]
    roots = [Path(split.root) for split in splits]
    if archives := [file.name for file in unopened if not any(root.is_relative_to(file) for root in roots)]:
        lines.append(f"Not opened: {join_first_few(archives)}.")
    links = [folder / name for folder, entries in tree.scanned.items() for name in entries.broken_links]
    return lines + [f"Not used: {link}, a broken link." for link in links[:5]]
