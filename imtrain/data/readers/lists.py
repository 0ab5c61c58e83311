"""Read a table of images and labels (--train_list and its siblings), and find the file that each row refers to."""

import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.config.options import COLUMN_FLAGS, Options
from imtrain.data.dataset import too_many_unreadable
from imtrain.data.readers.folders import Tree, is_image_name
from imtrain.data.readers.index import Listing
from imtrain.data.readers.labels import (
    Columns,
    Labels,
    NoLabelsError,
    check_spelling,
    choose_columns,
    choose_image_column,
    classes_in,
    column_classes,
    encode_labels,
    is_boolean_column,
    is_label_header,
    normal_label,
    read_groups,
    read_labels,
    read_splits,
    table_cache_key,
)
from imtrain.data.readers.split import SPLITS, Split, is_number, normal_name, normal_number, split_of
from imtrain.data.readers.tables import NotAnImageTableError, Table, mostly_images, read_table
from imtrain.system.errors import UserError, join_first_few


def _path_key(name: str) -> str:
    """A path in lower case and without its image extension."""
    folded = normal_name(name).casefold()
    return folded.rpartition(".")[0] if is_image_name(folded) else folded


def _best_matches(names: list[str], path: str) -> list[str]:
    """Narrow down files that have the same key. An extension in `path` must match, and letter case breaks ties."""
    if is_image_name(path):
        names = [name for name in names if name.lower().endswith(path[path.rindex(".") :].lower())]
    if len(names) < 2:
        return names
    return [name for name in names if name.endswith(path) or name.rpartition(".")[0].endswith(path)] or names


@functools.lru_cache(4096)
def _split_of_folder(folder: str) -> str | None:
    return next(filter(None, map(split_of, folder.split("/"))), None)


def _split_of_file(name: str) -> str | None:
    return _split_of_folder(name.rpartition("/")[0])


class ImageFinder:
    """Resolves a table's paths and ids to image files, as paths relative to `root`. docs/tables.md lists the rules."""

    def __init__(self, tree: Tree, root: Path) -> None:
        self.tree, self.root = tree, root
        self.visited: list[str] = []
        self.names = set(tree.all_images(root, self.visited))
        self._tails: dict[int, dict[str, list[str]]] = {}
        self._outside: dict[str, dict[str, list[str]]] = {}

    def find(self, cell: str, table_folder: str, split: str | None = None, only_in_split: bool = False) -> list[str]:
        """Return all files that match equally well, preferring those in the folder of `split`.

        `table_folder` is relative to the root. With `only_in_split`, files in another split's folder never match.
        """
        if not cell:
            return []
        if table_folder == "." and cell in self.names:
            return [cell]
        path = os.path.normpath(cell.replace("\\", "/"))
        found = self._find_by_full_path(path, table_folder)
        if not found:
            found = self._find_by_partial_path(path)
            if split and split in self._splits_with_folders:
                in_split = [name for name in found if _split_of_file(name) == split]
                found = in_split or [name for name in found if not (only_in_split and _split_of_file(name))]
        return sorted([name for name in found if not self.is_excluded(name)] or found[:1])

    def is_excluded(self, name: str) -> bool:
        return bool(self.tree.exclude) and self.tree.is_excluded(os.path.join(self.root, name))

    @functools.cached_property
    def _splits_with_folders(self) -> set[str | None]:
        return set(map(_split_of_file, self.names))

    @functools.cached_property
    def _by_number(self) -> dict[str, list[str]]:
        """The files with numeric names. Spreadsheets turn the id 0007 into 7."""
        found: dict[str, list[str]] = {}
        for stem, names in self._by_tail(1).items():
            if stem.isdecimal():
                found.setdefault(normal_number(stem), []).extend(names)
        return found

    def _by_tail(self, depth: int) -> dict[str, list[str]]:
        """The files by the key of their last `depth` path components, or of their whole path if `depth` is 0."""
        if depth not in self._tails:
            found = self._tails[depth] = {}
            for name in self.names:
                found.setdefault(_path_key("/".join(name.split("/")[-depth:])), []).append(name)
        return self._tails[depth]

    def _find_inside(self, path: str) -> list[str]:
        return [path] if path in self.names else _best_matches(self._by_tail(0).get(_path_key(path), []), path)

    def _find_outside(self, path: str) -> list[str]:
        folder, name = os.path.split(path)
        if folder not in self._outside:
            full = os.path.join(self.root, folder)
            self.visited.append(full)
            found = self._outside[folder] = {}
            for other in filter(is_image_name, os.listdir(full) if os.path.isdir(full) else []):
                found.setdefault(_path_key(other), []).append(os.path.join(folder, other))
        return _best_matches(self._outside[folder].get(_path_key(name), []), name)

    def _find_by_full_path(self, path: str, table_folder: str) -> list[str]:
        """Match a path that is absolute, or relative to the root or to the table."""
        if path.startswith(("/", "../")) and (found := self._find_outside(path)):
            return found
        paths = {path.lstrip("/"), os.path.normpath(f"{table_folder}/{path}") if table_folder != "." else path}
        inside = {name for each in paths if not each.startswith("../") for name in self._find_inside(each.lstrip("/"))}
        return sorted(inside) or [name for each in paths if each.startswith("../") for name in self._find_outside(each)]

    def _find_by_partial_path(self, path: str) -> list[str]:
        """Match the end of a file's path, a path from another machine, or a number without its leading zeros."""
        tail = path.lstrip("/")
        components = tail.split("/")
        if found := _best_matches(self._by_tail(len(components)).get(_path_key(tail), []), tail):
            return found
        for start in range(1, len(components)):
            # The file name alone is too weak a match, unless its folder has the root's name.
            if start < len(components) - 1 or components[start - 1] == self.root.name:
                if found := self._find_inside("/".join(components[start:])):
                    return found
        return self._by_number.get(normal_number(path), []) if is_number(path) else []


class _Annotation(NamedTuple):
    labels: Labels
    group: int
    split: str


def build_listing(
    table: Table,
    columns: Columns,
    names: Sequence[str | None],
    labels: list[Labels],
    opt: Options,
    split: str,
    declared_classes: Sequence[str] = (),
) -> Listing:
    """Merge the table's rows into one entry per image, sorted by name.

    `names` has each row's image, or None to skip the row. `split` applies if there is no split column.
    `declared_classes` is the format's own ordered list of classes, if it has one.
    """
    splits = [split] * len(names) if columns.split is None else read_splits(table, columns.split)
    groups = [0] * len(names) if columns.group is None else read_groups(table.columns[columns.group])
    labelled_splits = {row_split for row_split, row_labels in zip(splits, labels, strict=True) if row_labels}
    if not labelled_splits:
        raise NoLabelsError(f"{table.file} has no labels. Check --label_column, or pass a table with labels.")

    images: dict[str, _Annotation] = {}
    for row, (name, new) in enumerate(zip(names, map(_Annotation, labels, groups, splits), strict=True)):
        if name is None or (new.split == "test" and "test" not in labelled_splits):  # As in a competition.
            continue
        if not new.labels and not opt.multi_label:
            raise table.error(row, f"{name} has no label. Add one, remove the row, or pass --multi_label.")
        old = images.setdefault(name, new)
        if old == new:
            continue
        if (old.split, old.group) != (new.split, new.group):
            raise table.error(row, f"{name} is in two {'groups' if old.split == new.split else 'splits'}. Keep one.")
        if not opt.multi_label:
            both = f"{old.labels[0]!r} and {new.labels[0]!r}"
            raise table.error(row, f"{name} is labelled both {both}. Keep one label, or pass --multi_label.")
        images[name] = new._replace(labels=tuple(sorted({*old.labels, *new.labels})))
    if not images:
        raise UserError(f"all images of {table.file} are excluded. Check --exclude.")

    order = sorted(images)
    rows, header_classes = [images[name].labels for name in order], column_classes(table, columns.labels)
    classes = list(declared_classes) or classes_in([*rows, header_classes])
    if not (declared_classes or opt.classes):
        check_spelling(classes, table)
    arrays = {"splits": np.array([SPLITS.index(images[name].split) for name in order], np.int8)}
    if columns.group is not None:
        arrays["groups"] = np.array([images[name].group for name in order], np.int64)
    notes = (f"Columns of {table.file.name}: {columns.describe(table)}",)
    declares_classes = bool(declared_classes or header_classes or opt.multi_label)
    return Listing(order, encode_labels(rows, classes, opt.multi_label), classes, [], arrays, notes, declares_classes)


def _missing_message(table: Table, column: int, rows: list[int], finder: ImageFinder) -> str:
    first = f"{table.locate(rows[0])}: {table.columns[column][rows[0]]}"
    return f"{len(rows):,} images of {table.file} were not found in {finder.root} ({first}). Check --data_dir."


def _find_files(table: Table, columns: Columns, finder: ImageFinder, split: str) -> tuple[list[str | None], list[int]]:
    """Return each row's file (None if it is excluded), and the rows whose files are missing."""
    assert columns.image is not None
    cells, folder = table.columns[columns.image], os.path.relpath(table.file.parent, finder.root)
    table_split = split_of(table.file.stem) or (split_of(table.file.parent.name) if folder[0] != "." else None)
    if table_split or columns.split is None:
        splits = [table_split or split] * len(cells)
    else:
        splits = read_splits(table, columns.split)
    names: list[str | None] = []
    missing = []
    for row, cell in enumerate(map(str, cells)):
        if not cell:
            raise table.error(row, "the image cell is empty. Fix or remove the row.")
        found = finder.find(cell, folder, splits[row], only_in_split=table_split is not None)
        if len(found) > 1:
            remedy = f"Pass the images' folder as --{split}_dir, skip some with --exclude, or write longer paths."
            raise table.error(row, f"{cell} could be {' or '.join(found[:3])}. {remedy}")
        name = found[0] if found else cell
        names.append(None if finder.is_excluded(name) else name)
        if names[-1] and not found:
            missing.append(row)
    if too_many_unreadable(len(missing), len(names)):
        raise UserError(_missing_message(table, columns.image, missing, finder))
    return names, missing


def _labels_from_folders(table: Table, names: list[str | None]) -> list[Labels]:
    """Label each image with the name of its folder, for a table without a label column."""
    paths = [os.path.dirname(name or "") for name in names]
    paths_by_name: dict[str, list[str]] = {}
    for path in sorted(set(paths) - {""}):
        paths_by_name.setdefault(os.path.basename(path), []).append(path)
    same_name = [each for each in paths_by_name.values() if len(each) > 1]
    if same_name and len({path.count("/") for path in set(paths) - {""}}) > 1:
        folders = join_first_few(same_name[0], 2)
        raise UserError(f"{table.file} has no labels, and {folders} could be one class or two. Add a label column.")
    if any(is_label_header(table.key(column)) for column in range(len(table.columns))):
        raise NoLabelsError(f"the label column of {table.file} is empty. Fill it in.")
    if len(paths_by_name) < 2 or all(map(split_of, paths_by_name)):
        raise NoLabelsError(f"{table.file} has no label column, and its images are not in class folders. Add one.")
    labels = {path: (normal_label(name),) for name, each in paths_by_name.items() for path in each}
    return [labels.get(path, ()) for path in paths]


def _is_long_format(table: Table, columns: Columns, opt: Options) -> bool:
    """Whether a multi-label table has a separate row for each of an image's labels."""
    images = table.columns[columns.image or 0]

    def varies_per_image(column: int) -> bool:
        return len(set(zip(images, table.columns[column], strict=True))) > len(set(images))

    if len(columns.labels) != 1 or not varies_per_image(columns.labels[0]):
        return False
    for column in [] if opt.label_column else range(len(table.columns)):
        if column not in columns.labels and is_boolean_column(table, column) and varies_per_image(column):
            raise UserError(
                f"the column {table.name(column)} of {table.file} may mark a row's label as absent. "
                f"Remove such rows. If all rows count, pass --label_column {table.name(columns.labels[0])}."
            )
    return True


def list_table(file: Path, finder: ImageFinder, opt: Options, split: str) -> Listing:
    """List the labelled images of a table, without using the index."""
    folder = os.path.relpath(file.parent, finder.root)

    def is_image(cell: str) -> bool:
        return bool(finder.find(cell, folder))

    table = read_table(file, is_image, any(getattr(opt, name) for name in COLUMN_FLAGS), opt.multi_label)
    if table is None or (image := choose_image_column(table, opt, is_image)) is None:
        known = f" Its columns are {join_first_few(table.header, 12)}." if table and table.header else ""
        raise NotAnImageTableError(
            f"no column of {file} lists images that are in {finder.root}.{known} Check the table and --data_dir."
        )
    if not mostly_images(table.columns[image], is_image):
        absent = [row for row, cell in enumerate(table.columns[image]) if not is_image(str(cell))]
        raise NotAnImageTableError(_missing_message(table, image, absent, finder))
    columns = choose_columns(table, opt, image)
    names, missing = _find_files(table, columns, finder, split)
    is_long = opt.multi_label and _is_long_format(table, columns, opt)
    labels = read_labels(table, columns.labels, opt, is_long) if columns.labels else _labels_from_folders(table, names)
    if missing:  # A line such as `Total,60` must not add a class.
        with_file = Counter(n for each in labels for n in each) - Counter(n for row in missing for n in labels[row])
        for row in missing:
            if not is_image_name(names[row] or "") and not all(with_file[name] for name in labels[row]):
                raise table.error(row, f"{names[row]!r} is not an image in {finder.root}. Fix or remove the row.")
    return build_listing(table, columns, names, labels, opt, split)._replace(sources=[str(file), *finder.visited])


def read_list(file: Path, tree: Tree, root: Path, opt: Options, split: str) -> dict[str, Split]:
    """Read the splits of a table whose images are under `root`. Without a split column, all rows belong to `split`."""
    if not file.is_file():
        raise UserError(f"the table {file} does not exist. Check its path.")
    kind = f"list {file} {split} {table_cache_key(opt)}"
    entry = tree.index(root, kind, lambda: list_table(file, ImageFinder(tree, root), opt, split))
    return tree.split(root, entry).divide(entry.arrays["splits"])
