"""Read the labelled images that a table lists."""

import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.config.options import COLUMN_FLAGS, Options
from imtrain.data.dataset import too_many
from imtrain.data.readers.folders import Tree, is_image_name
from imtrain.data.readers.index import Listing
from imtrain.data.readers.labels import (
    Columns,
    NoLabelsError,
    Tags,
    choose_columns,
    find_classes,
    image_column,
    is_label_header,
    is_yes_or_no,
    number_labels,
    plain_label,
    read_groups,
    read_splits,
    read_tags,
    switch_classes,
)
from imtrain.data.readers.split import (
    SPLITS,
    Split,
    is_number,
    normal_name,
    plain_number,
    split_of,
    table_settings,
)
from imtrain.data.readers.tables import NotAListError, Table, mostly_images, read_table
from imtrain.system.errors import UserError, some_of

# Find the file that a table's cell means.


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


# The labelled images that a table lists.


class _Image(NamedTuple):
    tags: Tags
    group: int
    split: str


def labelled_rows(
    table: Table,
    columns: Columns,
    names: list[str | None],
    tags: list[Tags],
    opt: Options,
    split: str,
    declared: Sequence[str] = (),
) -> Listing:
    """`names` has each row's image, or None for a row to pass over. `split` is for a table without that column.

    `declared` are the classes in their order, where the format has a list of them.
    """
    splits = [split] * len(names) if columns.split is None else read_splits(table, columns.split)
    groups = [0] * len(names) if columns.group is None else read_groups(table.columns[columns.group])
    labelled = {own for own, own_tags in zip(splits, tags, strict=True) if own_tags}
    if not labelled:
        raise NoLabelsError(f"{table.file} holds no labels. Check --label_column, or give a table that has them.")

    images: dict[str, _Image] = {}
    for row, (name, image) in enumerate(zip(names, map(_Image, tags, groups, splits), strict=True)):
        if name is None or (image.split == "test" and "test" not in labelled):  # As in a competition.
            continue
        if not image.tags and not opt.multi_label:
            raise table.error(row, f"{name} has no label. Give it one, remove the row, or give --multi_label.")
        if (earlier := images.setdefault(name, image)) == image:
            continue
        if earlier.split != image.split or earlier.group != image.group:
            raise table.error(
                row, f"{name} is in two {'groups' if earlier.split == image.split else 'splits'}. Keep one."
            )
        if not opt.multi_label:
            both = f"{earlier.tags[0]!r} and {image.tags[0]!r}"
            raise table.error(row, f"{name} is both {both}. Keep one label, or give --multi_label.")
        images[name] = image._replace(tags=tuple(sorted({*earlier.tags, *image.tags})))

    if not images:
        raise UserError(f"no image of {table.file} is left. Check --exclude.")
    order = sorted(images)
    rows = [images[name].tags for name in order]
    headers = tuple(switch_classes(table, columns.labels)) if len(columns.labels) > 1 else ()
    classes = list(declared) or find_classes([*rows, headers], table, are_named=bool(opt.classes))
    arrays = {"splits": np.array([SPLITS.index(images[name].split) for name in order], np.int8)}
    if columns.group is not None:
        arrays["groups"] = np.array([images[name].group for name in order], np.int64)
    note = f"Columns of {table.file.name}: {columns.describe(table)}"
    return Listing(
        order,
        number_labels(rows, classes, opt.multi_label),
        classes,
        [],
        arrays,
        (note,),
        bool(declared or headers or opt.multi_label),
    )


def _missing_message(table: Table, column: int, rows: list[int], finder: ImageFinder) -> str:
    first = f"{table.place(rows[0])}: {table.columns[column][rows[0]]}"
    return f"{len(rows):,} images of {table.file} are not below {finder.root} ({first}). Check --data_dir."


def _find_files(table: Table, columns: Columns, finder: ImageFinder, split: str) -> tuple[list[str | None], list[int]]:
    """Each row's file, or None if it is excluded, and the rows whose file is missing."""
    assert columns.image is not None
    cells, folder = table.columns[columns.image], os.path.relpath(table.file.parent, finder.root)
    stated = split_of(table.file.stem) or (split_of(table.file.parent.name) if folder[0] != "." else None)
    splits = [stated or split] * len(cells) if stated or columns.split is None else read_splits(table, columns.split)
    names: list[str | None] = []
    missing = []
    for row, cell in enumerate(map(str, cells)):
        found = finder.find(cell, folder, splits[row], keeps_to_split=stated is not None)
        if len(found) > 1:
            remedy = (
                f"Say where the paths start with --{split}_dir, leave some out with --exclude, or write more of them."
            )
            raise table.error(row, f"{cell} may be {' or '.join(found[:3])}. {remedy}")
        if not cell:
            raise table.error(row, "no image is named. Mend or remove the row.")
        name = found[0] if found else cell
        names.append(None if finder.is_excluded(name) else name)
        missing += [row] if names[-1] and not found else []
    if too_many(len(missing), len(names)):
        raise UserError(_missing_message(table, columns.image, missing, finder))
    return names, missing


def _folders_as_labels(table: Table, names: list[str | None]) -> list[Tags]:
    paths = [os.path.dirname(name or "") for name in names]
    folders = list(map(os.path.basename, paths))
    by_name: dict[str, list[str]] = {}
    for path in sorted(set(paths) - {""}):
        by_name.setdefault(os.path.basename(path), []).append(path)
    namesakes = [each for each in by_name.values() if len(each) > 1]
    if namesakes and len({path.count("/") for each in by_name.values() for path in each}) > 1:
        raise UserError(
            f"{table.file} has no labels, and {some_of(namesakes[0], 2)} may be one class or two. Add a column."
        )
    tags = {folder: (plain_label(folder),) if folder else () for folder in set(folders)}
    if any(is_label_header(table.word(column)) for column in range(len(table.columns))):
        raise NoLabelsError(f"the column of labels in {table.file} is empty. Fill it in.")
    if len(tags.keys() - {""}) < 2 or all(map(split_of, tags.keys() - {""})):
        raise NoLabelsError(f"{table.file} has no column of labels, and its images are not in class folders. Add one.")
    return [tags[folder] for folder in folders]


def _has_a_row_for_each_tag(table: Table, columns: Columns, opt: Options) -> bool:
    def differs_within_an_image(column: int) -> bool:
        return len(set(zip(images, table.columns[column], strict=True))) > len(set(images))

    images = table.columns[columns.image or 0]
    if len(columns.labels) != 1 or not differs_within_an_image(columns.labels[0]):
        return False
    for column in [] if opt.label_column else range(len(table.columns)):
        if (
            column not in columns.labels
            and all(map(is_yes_or_no, set(table.columns[column])))
            and differs_within_an_image(column)
        ):
            raise UserError(
                f"the column {table.name(column)} of {table.file} may say that a row's label is absent. "
                f"Remove such rows. If all rows count, give --label_column {table.name(columns.labels[0])}."
            )
    return True


def list_table(file: Path, finder: ImageFinder, opt: Options, split: str) -> Listing:
    folder = os.path.relpath(file.parent, finder.root)

    def names_image(cell: str) -> bool:
        return bool(finder.find(cell, folder))

    table = read_table(file, names_image, any(getattr(opt, name) for name in COLUMN_FLAGS), opt.multi_label)
    if table is None or (image := image_column(table, opt, names_image)) is None:
        known = f" Its columns are {some_of(table.header, 12)}." if table and table.header else ""
        raise NotAListError(
            f"no column of {file} names images that lie below {finder.root}.{known} "
            "Point --data_dir at the folder that holds them."
        )
    if not mostly_images(cells := table.columns[image], names_image):
        absent = [row for row, cell in enumerate(cells) if not names_image(str(cell))]
        raise NotAListError(_missing_message(table, image, absent, finder))
    columns = choose_columns(table, opt, image)
    names, missing = _find_files(table, columns, finder, split)
    is_long = opt.multi_label and _has_a_row_for_each_tag(table, columns, opt)
    tags = read_tags(table, columns.labels, opt, is_long) if columns.labels else _folders_as_labels(table, names)
    if missing:  # A line such as `Total,60` must not add a class.
        with_file = Counter(name for each in tags for name in each) - Counter(n for row in missing for n in tags[row])
        for row in missing:
            if not is_image_name(names[row] or "") and not all(with_file[name] for name in tags[row]):
                raise table.error(row, f"{names[row]!r} is no image below {finder.root}. Mend or remove the row.")
    return labelled_rows(table, columns, names, tags, opt, split)._replace(sources=[str(file), *finder.visited])


def parts_of(whole: Split, numbers: np.ndarray) -> dict[str, Split]:
    """By each image's place in SPLITS."""
    present = np.unique(numbers).tolist()
    return {SPLITS[n]: whole.part(numbers == n, SPLITS[n]) if len(present) > 1 else whole for n in present}


def read_list(file: Path, tree: Tree, root: Path, opt: Options, split: str) -> dict[str, Split]:
    """The splits that the table holds. Without a column for that, it is `split`. Its images lie below `root`."""
    if not file.is_file():
        raise UserError(f"there is no table {file}. Check its path.")
    kind = f"list {file} {split} {table_settings(opt)}"
    indexed = tree.index(root, kind, lambda: list_table(file, ImageFinder(tree, root), opt, split))
    return parts_of(tree.split(root, indexed), indexed.arrays["splits"])
