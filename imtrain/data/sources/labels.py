"""From a table's cells to classes: one name, tags in a cell, or columns of 0 and 1."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from imtrain.data.sources.files import digest_of
from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.split import NO_CLASS, normal_name, plain_number, sorted_classes
from imtrain.data.sources.tables import Cell, Table
from imtrain.data.sources.tags import cell_of_tags, quoted_list, tags_in, vectors_in
from imtrain.system.errors import UserError

BOXES_HEADER, WORDS_PER_BOX = "predictionstring", 5  # Kaggle's: each class is followed by its bounding box.
EMPTY = re.compile(r"|-|\[\]|#?n/?a|nan|null|-?inf", re.IGNORECASE)
FORMULA_ERROR = re.compile(r"#.+[!?]")
THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")
YES, NO = ("1", "true", "yes", "x"), ("0", "-1", "false", "no", "")

Tags = tuple[str, ...]
"""One image's classes."""


def plain_label(cell: str) -> str:
    return plain_number(normal_name(" ".join(cell.split())))


def says_yes(cell: Cell) -> bool:
    return isinstance(cell, str) and plain_number(cell).lower() in YES


def is_yes_or_no(cell: Cell) -> bool:
    return isinstance(cell, str) and plain_number(cell).lower() in YES + NO


def _names_in_texts(
    table: Table, column: int, texts: list[str], flags: SourceFlags, is_long: bool
) -> dict[str, list[str]]:
    cells = table.columns[column]
    for cell in texts:
        if FORMULA_ERROR.fullmatch(cell):
            raise table.error(cells.index(cell), f"{cell} is no label. Mend the cell.")
        if THOUSANDS.fullmatch(cell) and not flags.multi_label:
            raise table.error(cells.index(cell), f"the label {cell!r} can be read in two ways. Write plain digits.")
    if table.word(column) == BOXES_HEADER:
        return {cell: cell.split()[::WORDS_PER_BOX][: None if flags.multi_label else 1] for cell in texts}
    if flags.multi_label and not is_long:
        return tags_in(texts)
    labels = {plain_label(cell): cell for cell in texts}
    if not (flags.multi_label or flags.keeps_cells_whole) and (suspect := cell_of_tags(labels, table.word(column))):
        raise table.error(
            cells.index(labels[suspect]),
            f"{suspect!r} seems to be several tags. Give --multi_label, or --no_multi_label if it is one class.",
        )
    return {cell: [cell] for cell in texts}


def _from_one_column(table: Table, column: int, flags: SourceFlags, is_long: bool) -> list[Tags]:
    cells = table.columns[column]
    filled = [cell for cell in dict.fromkeys(cells) if cell and (isinstance(cell, tuple) or not EMPTY.fullmatch(cell))]
    names: Mapping[Any, Sequence[str]] | None = vectors_in(filled)
    if names is None:
        lists = {cell: cell if isinstance(cell, tuple) else quoted_list(cell) for cell in filled}
        texts = [str(cell) for cell in filled if lists[cell] is None]
        names = {cell: each for cell, each in lists.items() if each} | _names_in_texts(
            table, column, texts, flags, is_long
        )
    tags = {cell: tuple(map(plain_label, each)) for cell, each in names.items()}
    return [tags.get(cell, ()) for cell in cells]


def _from_switches(table: Table, columns: list[int]) -> list[Tags]:
    is_set = np.zeros((len(table.columns[0]), len(columns)), bool)
    has_zeros = any(plain_number(str(cell)) == "0" for column in columns for cell in set(table.columns[column]))
    for number, column in enumerate(columns):
        cells = table.columns[column]
        values = {cell: plain_number(str(cell)) for cell in dict.fromkeys(cells)}
        # Beside 0, a -1 stands for a doubt.
        odd = [c for c, value in values.items() if not is_yes_or_no(c) or (value == "-1" and has_zeros)]
        if odd:
            message = f"{odd[0]!r} in the column {table.name(column)} is neither 0 nor 1."
            raise table.error(cells.index(odd[0]), f"{message} Write one of them, or leave the column out.")
        yes = set(filter(says_yes, values))
        is_set[:, number] = [cell in yes for cell in cells]
    names = np.array(switch_classes(table, columns), object)
    distinct, row_of = np.unique(is_set, axis=0, return_inverse=True)
    tags = [tuple(names[row]) for row in distinct]
    return [tags[row] for row in row_of.reshape(-1).tolist()]


def switch_classes(table: Table, columns: list[int]) -> list[str]:
    return [plain_label(table.name(column)) for column in columns]


def read_tags(table: Table, columns: list[int], flags: SourceFlags, is_long: bool = False) -> list[Tags]:
    """For each row. Without --multi_label, there is one tag or none. A table that `is_long` has a row for each tag."""
    rows = _from_switches(table, columns) if len(columns) > 1 else _from_one_column(table, columns[0], flags, is_long)
    for row, tags in enumerate([] if flags.multi_label else rows):
        if len(tags) > 1:
            raise table.error(row, f"the image is {' and '.join(tags)}. Give --multi_label, or another --label_column.")
    return rows


def read_groups(cells: Sequence[Cell]) -> list[int]:
    """0 for an image that belongs to no group."""
    numbers = {
        cell: 0 if EMPTY.fullmatch(str(cell)) else digest_of(plain_label(str(cell)).casefold().encode())
        for cell in set(cells)
    }
    return [numbers[cell] for cell in cells]


def find_classes(rows: Iterable[Tags], table: Table, are_named: bool) -> list[str]:
    """Unless the classes `are_named` elsewhere, two that are spelled nearly alike are taken for a slip."""
    classes = sorted_classes(name for tags in set(rows) for name in tags)
    spelling: dict[str, str] = {}
    for name in [] if are_named else classes:
        if (other := spelling.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            raise UserError(
                f"{table.file} has both {other!r} and {name!r}. Spell them alike, or list both in --classes."
            )
    return classes


def number_labels(rows: Sequence[Tags], classes: list[str], multi_label: bool) -> np.ndarray:
    """As `Split.labels`."""
    number, place = {name: label for label, name in enumerate(classes)}, {tags: n for n, tags in enumerate(set(rows))}
    distinct = np.full((len(place), max(1, *map(len, place))), NO_CLASS, np.int32)
    for tags, row in place.items():
        labels = sorted({number[name] for name in tags}, reverse=True)
        distinct[row, : len(labels)] = labels
    numbered = distinct[[place[tags] for tags in rows]]
    return numbered if multi_label else np.ascontiguousarray(numbered[:, 0])
