"""Tell which folders are splits and which are classes, and report the images that no split uses."""

import os
import re
import time
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from imtrain.config.options import Options, data_options
from imtrain.data.readers import folders
from imtrain.data.readers.folders import (
    PLAIN_FOLDERS,
    TABLE_SUFFIXES,
    Tree,
    check_one_reading,
    class_folders,
    classes_of,
)
from imtrain.data.readers.index import Listing
from imtrain.data.readers.labels import NoLabelsError
from imtrain.data.readers.lists import ImageFinder, list_table, read_list
from imtrain.data.readers.split import (
    SPLITS,
    Reader,
    Split,
    class_key,
    is_split_name,
    split_list,
    split_of,
)
from imtrain.data.readers.tables import NotAListError
from imtrain.system.errors import UserError, some_of

# Tell which folders are splits, which are classes, and which only wrap others. Where that is open, ask.


KAGGLE_LABELS, KAGGLE_DEPTH = "LOC_val_solution.csv", 4  # Of ILSVRC/Data/CLS-LOC/val.
OWN_TABLE = "metadata"  # Hugging Face's name for the table inside a split's folder.
NOT_LABELS = re.compile(r"sample|submission|readme|licen[cs]e", re.IGNORECASE)
TABLES_TO_TRY = 10


def step_in(tree: Tree, folder: Path, classes: Collection[str] = ()) -> Path:
    """Through the lone folders that unpacking leaves, to one that holds several."""
    inner = folder
    while len(children := tree.image_folders(inner, 2)) == 1 and class_key(children[0]) not in classes:
        if folder == tree.root and is_split_name(children[0]):
            break
        inner /= children[0]
    return inner if children else folder


def _tables_from(tree: Tree, folder: Path) -> list[Path]:
    """Those in the folder and above it, up to the data folder."""
    folders = [each for each in (folder, *folder.parents) if each.is_relative_to(tree.root)]
    tables = [file for each in folders for file in tree.files(each, TABLE_SUFFIXES) if not NOT_LABELS.search(file.name)]
    return sorted(tables, key=lambda file: file.suffix == ".txt")


def _without_labels(tree: Tree, folder: Path, split: str) -> Split:
    if not tree.holds_images(folder):
        raise UserError(f"there are no images in {folder}. Point --data_dir at a folder of class folders.")
    tables = [file.name for file in _tables_from(tree, folder) if split_of(file.stem) in (split, None)]
    such_as = f" ({some_of(tables, 3)}?)" if tables else ""
    raise UserError(
        f"{folder} holds images but no class folders. Give a table of image and label with --{split}_list{such_as}, "
        "or put each image into a folder named after its class."
    )


def named_classes(tree: Tree, folder: Path, split: str) -> Split:
    """The folders in it are the classes."""
    inner = step_in(tree, folder)
    return class_folders(tree, inner) if tree.image_folders(inner, 1) else _without_labels(tree, folder, split)


def _agrees_with_folders(file: Path, finder: ImageFinder, images: int) -> bool:
    """Or says nothing about their images."""
    try:
        listed = list_table(file, finder, data_options(), "train")
    except (NotAListError, NoLabelsError):
        return True
    except UserError:
        return False
    pairs = {(name.partition("/")[0], label) for name, label in zip(listed.names, listed.labels, strict=True)}
    split = split_of(file.stem)
    divides = listed.arrays["splits"].any() or split in ("val", "test") or (split and len(listed.names) < 0.95 * images)
    return not divides and all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))


class Layout:
    """The splits in the data folder, but for those that `flags` name."""

    def __init__(self, tree: Tree, opt: Options) -> None:
        self.tree, self.opt = tree, opt
        self.top = step_in(tree, tree.root)
        self.classes: list[str] | None = None
        """Of the training split, if it is class folders."""
        self.train_folder: Path | None = None
        self.uses_table = False
        self.by_split = self._split_folders()
        self.has_folders = bool(self.by_split or len(tree.image_folders(self.top, 2)) == 2)

    def _has_subfolders(self, folder: Path) -> bool:
        return bool(self.tree.image_folders(folder, 1))

    def _split_folders(self) -> dict[str, list[Path]]:
        """`train`, `bullet_train` and `test_tube` are classes if they hold loose images among other folders."""
        tree, top = self.tree, self.top
        named = {top / n: split for n in tree.subfolders(top) if (split := split_of(n)) and tree.holds_images(top / n)}
        named |= {folder: "train" for folder in named if str(folder) == self.opt.train_dir}
        plain = {folder: split for folder, split in named.items() if is_split_name(folder.name)}
        has_others = len(tree.image_folders(top, len(named) + 1)) > len(named)
        are_splits = (
            any(map(self._has_subfolders, plain))
            or ("train" in plain.values() and len(set(plain.values())) > 1)
            or len({split for folder, split in named.items() if self._has_subfolders(folder)}) > 1
            or (not has_others and (len(named) == 1 or len(set(named.values())) > 1))
        )
        found = {split: [folder for folder in named if named[folder] == split] for split in SPLITS}
        return {split: folders for split, folders in found.items() if folders and are_splits}

    def _class_root(self, folder: Path) -> Path | None:
        """Where a split's class folders are. A lone folder such as test/images or test/unknown is no class."""
        keys = set(map(class_key, self.classes or []))
        inner = step_in(self.tree, folder, keys)
        children = self.tree.image_folders(inner, 2)
        if len(children) == 1 and class_key(children[0]) not in keys:
            return (
                None if keys or children[0].lower() in (*PLAIN_FOLDERS, "unknown") or split_of(children[0]) else inner
            )
        return inner if children else None

    def _unnamed_tables(self, folder: Path) -> list[Path]:
        return [
            file
            for file in _tables_from(self.tree, folder)
            if str(file) not in (split_list(self.opt, name) for name in SPLITS)
        ]

    def _tables_beside(self, root: Path) -> list[Path]:
        """Those that may label the class folders in `root`, or divide them. The training split's come first."""
        tables = self._unnamed_tables(root)
        if self.by_split:
            return [file for file in tables if split_of(file.stem) == "train"]
        for above in (each for each in root.parents if each.is_relative_to(self.tree.root)):  # Such as meta/test.txt.
            for folder in (
                above / name for name in self.tree.subfolders(above) if not root.is_relative_to(above / name)
            ):
                tables += [file for file in self._unnamed_tables(folder) if split_of(file.stem) and file not in tables]
        return sorted(tables, key=lambda file: split_of(file.stem) != "train")

    def _check_tables_agree(self, listing: Listing, root: Path) -> None:
        tables = self._tables_beside(root)[:TABLES_TO_TRY]
        listing.sources.extend(map(str, {self.tree.root, *tables, *(file.parent for file in tables)}))
        finder = ImageFinder(self.tree, root) if tables else None
        for file in tables:
            assert finder is not None
            if not _agrees_with_folders(file, finder, len(listing.names)):
                split = split_of(file.stem) or "train"
                raise UserError(
                    f"{file} lists these images, so their folders may not tell their classes and splits. Give it as "
                    f"--{split}_list, and others like it. To go by the folders, give {root} as --train_dir."
                )

    def _found_classes(self, root: Path, split: str) -> Split:
        def check(listing: Listing) -> None:
            if split == "train":
                self._check_tables_agree(listing, root)
                check_one_reading(listing.names, root)

        return class_folders(
            self.tree, root, check, f" found {split} {[split_list(self.opt, name) for name in SPLITS]}"
        )

    def _labelled_by(self, file: Path, folder: Path, split: str) -> Reader:
        self.uses_table = True
        return lambda: next(iter(read_list(file, self.tree, folder, self.opt, split).values()))

    def _has_labels(self, file: Path, folder: Path, split: str) -> bool:
        try:
            return bool(read_list(file, self.tree, folder, self.opt, split))
        except NoLabelsError:
            return False
        except UserError:  # A competition's test.csv holds all kinds of columns.
            return split == "val" or file.parent == folder

    def _loose_images(self, folder: Path, split: str) -> Reader | None:
        """Only a table with a conventional name is taken unasked. None for images that have no labels."""
        tables = self._unnamed_tables(folder)
        own = [file for file in tables if file.parent == folder and file.stem.lower() == OWN_TABLE]
        own += [
            file
            for above in folder.parents[:KAGGLE_DEPTH]
            if split == "val" and (file := above / KAGGLE_LABELS).exists()
        ]
        if own and (split == "train" or self._has_labels(own[0], folder, split)):
            return self._labelled_by(own[0], folder, split)
        tables = [file for file in tables if file.parent == folder or split_of(file.stem) == split][:TABLES_TO_TRY]
        if split != "train" and (found := [file for file in tables if self._has_labels(file, folder, split)]):
            raise UserError(
                f"{found[0]} may hold the labels of {folder}. Give it as --{split}_list, "
                f"or leave the folder out with --exclude '{folder.relative_to(self.tree.root)}'."
            )
        is_needed = split == "train" or (split == "val" and not self.opt.train_list) or len(self.by_split) == 1
        return partial(_without_labels, self.tree, folder, split) if is_needed and not self.opt.train_list else None

    def _reader(self, split: str) -> Reader | None:
        roots = {folder: self._class_root(folder) for folder in self.by_split[split]}
        labelled = [root for root in roots.values() if root]
        if len(labelled) > 1:
            names = " and ".join(folder.name for folder, root in roots.items() if root)
            raise UserError(f"{self.top} holds both {names}. Say which is meant with --{split}_dir.")
        if not labelled:
            return self._loose_images(min(roots, key=lambda folder: len(folder.name)), split)
        if split == "train":
            self.take_classes_from(labelled[0])
        return partial(self._found_classes, labelled[0], split)

    def take_classes_from(self, folder: Path) -> None:
        self.train_folder, self.classes = folder, classes_of(self.tree.subfolders(folder))

    def _refuse_unnamed_splits(self) -> None:
        keys = set(map(class_key, self.classes or []))
        taken = [folder for folders in self.by_split.values() for folder in folders]
        for folder in (self.top / name for name in self.tree.subfolders(self.top)):
            is_taken = folder in taken or (self.train_folder and self.train_folder.is_relative_to(folder))
            if not is_taken and keys & set(map(class_key, self.tree.image_folders(step_in(self.tree, folder, keys)))):
                raise UserError(
                    f"{folder} holds the training split's classes, so it looks like a split. Give it as --val_dir or "
                    f"--test_dir, or leave it out with --exclude '{folder.relative_to(self.tree.root)}'."
                )

    def readers(self, named: Collection[str]) -> dict[str, Reader]:
        if not self.by_split and "train" not in named:
            if self._has_subfolders(self.top):
                self.take_classes_from(self.top)
                return {"train": partial(self._found_classes, self.top, "train")}
            found = {} if named else {"train": self._loose_images(self.top, "train")}
        else:
            found = {split: self._reader(split) for split in self.by_split if split not in named}
            if self.classes and not {"train", "val"} <= set(named):
                self._refuse_unnamed_splits()
        return {split: reader for split, reader in found.items() if reader}


# Say which images below the data folder no split uses, and why.


EXCLUDED = "--exclude leaves them out"
UNLISTED = "no table gives them a label"
UNLABELLED = "they lie in no split's class folder"


def _unused_files(tree: Tree, splits: list[Split], skipped: list[Path], visited: list[str]) -> list[str]:
    """Class folders are used whole, so a million images in them need no second look."""
    by_folders = [] if tree.exclude else [Path(split.root) for split in splits if split.kind.startswith(folders.KIND)]
    listed = [split for split in splits if Path(split.root) not in by_folders]

    def below(folder: Path) -> list[str]:
        if folder in skipped:
            return []
        if not any(each.is_relative_to(folder) for each in (*by_folders, *skipped)):
            return [f"{folder}/{name}" for name in tree.all_images(folder, visited)]
        visited.append(str(folder))
        content = tree.content(folder)
        names = tree.all_images(folder, []) if tree.has_own_images(folder) else []
        inner = [] if folder in by_folders else [path for name in content.folders for path in below(folder / name)]
        return [f"{folder}/{name}" for name in names if "/" not in name] + inner

    unused = set(below(tree.root))
    for split in listed if unused else []:
        unused.difference_update(os.path.normpath(os.path.join(split.root, name)) for name in split.names)
    return sorted(unused)


def _reason(tree: Tree, path: str, has_table: bool) -> str:
    return EXCLUDED if tree.is_excluded(path) else UNLISTED if has_table else UNLABELLED


def _lines(tree: Tree, splits: list[Split], skipped: list[Path]) -> Listing:
    visited: list[str] = []
    paths = _unused_files(tree, splits, skipped, visited)
    for pattern in [] if skipped else tree.exclude:
        beside = [
            f"{at / name}" for at, content in tree.contents.items() for name in (*content.folders, *content.files)
        ]
        if not any(map(Tree(tree.root, [pattern]).is_excluded, (*paths, *beside, *(f"{path}/" for path in beside)))):
            raise UserError(
                f"--exclude {pattern!r} matches no image. It is a path below {tree.root}, with * for any text."
            )
    has_table = not all(split.kind.startswith(folders.KIND) for split in splits)
    counts: dict[str, Counter[str]] = {}
    for path in paths:
        counts.setdefault(_reason(tree, path, has_table), Counter())[os.path.dirname(path)] += 1
    lines = []
    for reason, by_folder in counts.items():
        names = _shortened([os.path.relpath(folder, tree.root) for folder in sorted(by_folder)])
        hint = " --test_list can label test images." if reason != EXCLUDED and "test" in map(split_of, names) else ""
        lines.append(f"Not used: {sum(by_folder.values()):,} images in {', '.join(names)}, as {reason}.{hint}")
    return Listing([], np.zeros(0, np.int32), [], visited, notes=tuple(lines))


def _shortened(names: list[str], most: int = 8) -> list[str]:
    """Too many folders are named by those above them."""
    for depth in range(max(name.count("/") for name in names), 0, -1):
        if len(names) > most:
            names = sorted({"/".join(name.split("/")[:depth]) for name in names})
    shown = ["the data folder itself" if name == "." else f"{name}/" for name in names]
    return shown if len(shown) <= 3 * most else [*shown[: 3 * most], f"and {len(shown) - 3 * most:,} more folders"]


def account_for_images(tree: Tree, splits: list[Split], skipped: list[Path], unopened: list[Path]) -> list[str]:
    """`skipped` is the training folder of an evaluation, which is not looked into."""
    kind = f"unused {[split.kind for split in splits]} {skipped}"
    versions = " ".join(split.version or str(time.time_ns()) for split in splits)
    lines = []
    if tree.has_folder(tree.root):
        lines += tree.index(tree.root, kind, lambda: _lines(tree, splits, skipped), versions).about["notes"]
    lines += [f"Not used: {folder}/, the training split." for folder in skipped]
    roots = [Path(split.root) for split in splits]
    if archives := [file.name for file in unopened if not any(root.is_relative_to(file) for root in roots)]:
        lines.append(f"Not opened: {some_of(archives)}.")
    links = [folder / name for folder, content in tree.contents.items() for name in content.dead_links]
    return lines + [f"Not used: {link}, a link to nothing." for link in links[:5]]
