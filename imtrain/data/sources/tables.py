"""Read a table of image and label, as people and spreadsheets save it."""

import csv
import io
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.data.pipeline.unreadable import too_many
from imtrain.data.sources.files import digest_of
from imtrain.data.sources.folders import is_image_name
from imtrain.data.sources.index import Listing, cached_split
from imtrain.data.sources.split import Split, normal_name, sorted_classes
from imtrain.system.errors import UserError

SEPARATORS = ("\t", ",", ";", "|", " ")
KAGGLE_COLUMN = "predictionstring"  # The class, followed by bounding boxes.
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target", KAGGLE_COLUMN)
NO_LABEL = re.compile(r"|-|#?n/?a|nan|null|-?inf|#.+[!?]", re.IGNORECASE)
THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")
ROWS_TO_LOOK_AT = 100


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _FileFinder:
    """Finds the file that a cell means, with one folder listing in place of a `stat` for each row."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders: dict[str, dict[str, str | None]] = {}

    def _spellings(self, folder: str) -> dict[str, str | None]:
        """Each entry by its name, and loosely (any case, no extension) where only one entry fits."""
        if folder not in self.folders:
            path = self.root / folder
            names = os.listdir(path) if os.path.isdir(path) else []
            loose: dict[str, str | None] = {}
            for name in names:
                folded = normal_name(name).casefold()
                for key in (folded, os.path.splitext(folded)[0]) if is_image_name(name) else (folded,):
                    loose[key] = None if key in loose else name
            self.folders[folder] = loose | {name: name for name in names}
        return self.folders[folder]

    def find(self, cell: str) -> str | None:
        found = "/" if cell.startswith("/") else ""
        for part in filter(None, cell.replace("\\", "/").split("/")):
            spellings = self._spellings(found)
            name = part if part in (".", "..") else spellings.get(part) or spellings.get(normal_name(part).casefold())
            if name is None:
                return None
            found = found if name == "." else os.path.join(found, name)
        return found if is_image_name(found) else None


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Line number and trimmed cells of each row that is neither empty nor a comment."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if separator == " ":
            cells = list(filter(None, cells))
            # Only the extension shows where a path with spaces ends.
            end = next((place + 1 for place, cell in enumerate(cells) if is_image_name(cell)), 0)
            if 0 < end < len(cells):
                cells = [" ".join(cells[:end]), " ".join(cells[end:])]
        if any(cells) and not cells[0].startswith("# "):
            yield Row(reader.line_num, cells)


def _image_column(text: str, finder: _FileFinder, file: Path) -> tuple[str, int]:
    """The separator and column under which most of the first rows name an image that exists."""
    hits: dict[tuple[str, int], int] = {}
    for separator in SEPARATORS:
        for _, cells in islice(_rows(text, separator), ROWS_TO_LOOK_AT):
            for column, cell in enumerate(cells):
                if len(cells) > 1 and finder.find(cell):
                    # A label such as 3 can match a file 3.jpg, so a written extension counts for more.
                    hits[separator, column] = hits.get((separator, column), 0) + 1 + is_image_name(cell)
    if not hits:
        raise UserError(
            f"no row at the top of {file} holds a label and the path of an image below {finder.root}. "
            "Give rows of image and label, and point --data_dir at the folder where the paths start."
        )
    return max(hits, key=hits.__getitem__)


def _label_column(header: list[str], rows: list[Row], taken: set[int | None], file: Path) -> int:
    filled = sorted({column for _, cells in rows for column, cell in enumerate(cells) if cell} - taken)
    if len(filled) == 1:
        return filled[0]
    if not filled:
        raise UserError(f"{file} has no column left for the label. Check --group_column.")
    named = [column for name in LABEL_COLUMNS for column in filled if header[column : column + 1] == [name]]
    if not named:
        longest = max(rows, key=lambda row: sum(map(bool, row.cells)))
        raise UserError(
            f"{file}, line {longest.line}: cannot tell which of {longest.cells} is the label. "
            "Keep two columns, or add a header that calls one of them 'label'."
        )
    return named[0]


def _plain_label(cell: str) -> str:
    """Spreadsheets and NumPy write 3 as 3.0, 3,00, 03 or 3.0e+00."""
    if re.fullmatch(r"[+-]?\d+([.,]\d+)?([eE][+-]\d\d)?", cell):
        number = Decimal(cell.replace(",", "."))
        if number == int(number):
            return str(int(number))
    return normal_name(" ".join(cell.split()))


def _header_words(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _group_column(header: list[str], wanted: str, width: int, file: Path) -> int:
    (word,) = _header_words([wanted])
    if word in header:
        return header.index(word)
    if wanted.isdigit() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    columns = f"Its header has {', '.join(header)}" if header else f"It has no header, and {width} columns"
    raise UserError(f"{file} has no column {wanted!r} for --group_column. {columns}.")


def _group_number(cell: str) -> int:
    """0 for an image that belongs to no group."""
    return 0 if NO_LABEL.fullmatch(cell) else digest_of(_plain_label(cell).casefold().encode())


def _read_table(file: Path, root: Path, group_name: str | None) -> Listing:
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise UserError(f"{file} is not a text table. Save it as CSV (UTF-8).")
    text, finder = text.rstrip("\x1a"), _FileFinder(root)
    separator, image_column = _image_column(text, finder, file)

    def names_an_image(row: Row) -> bool:
        return is_image_name(row.cell(image_column)) or bool(finder.find(row.cell(image_column)))

    rows = list(_rows(text, separator))
    first = next(number for number, row in enumerate(rows) if names_an_image(row))
    header = _header_words(rows[first - 1].cells) if first else []
    # Tables that were joined repeat their header.
    rows = [row for row in rows[first:] if is_image_name(row.cell(image_column)) or _header_words(row.cells) != header]
    group_column = _group_column(header, group_name, len(rows[0].cells), file) if group_name else None
    label_column = _label_column(header, rows, {image_column, group_column}, file)
    has_boxes = header[label_column : label_column + 1] == [KAGGLE_COLUMN]

    label_of: dict[str, str] = {}
    group_of: dict[str, int] = {}
    missing = []
    for row in rows:
        line, cell, label = row.line, row.cell(image_column), row.cell(label_column)
        name = finder.find(cell)
        if name is None and not is_image_name(cell):
            raise UserError(f"{file}, line {line}: {cell!r} is no image below {root}. Mend or remove the row.")
        if NO_LABEL.fullmatch(label):
            raise UserError(f"{file}, line {line}: {cell} has no label ({label!r}). Give it one or remove the row.")
        if THOUSANDS.fullmatch(label):
            raise UserError(f"{file}, line {line}: the label {label!r} can be read in two ways. Write plain digits.")
        if name is None:
            missing.append(f"line {line}: {cell}")
        label = _plain_label(label.split()[0] if has_boxes else label)
        if label_of.setdefault(name or cell, label) != label:
            earlier = label_of[name or cell]
            raise UserError(f"{file}, line {line}: {cell} is both {earlier!r} and {label!r}. Keep one label.")
        group = 0 if group_column is None else _group_number(row.cell(group_column))
        if group_of.setdefault(name or cell, group) != group:
            raise UserError(f"{file}, line {line}: {cell} is in two groups. Keep one.")
    if too_many(len(missing), len(label_of)):
        raise UserError(f"{len(missing)} images of {file} are not below {root} ({missing[0]}). Check --data_dir.")

    classes = sorted_classes(label_of.values())
    spelling: dict[str, str] = {}
    for label in classes:
        if (other := spelling.setdefault(label.casefold(), label)) != label:
            raise UserError(f"{file} has both {other!r} and {label!r}. Spell them alike, or rename one class.")
    number = {name: label for label, name in enumerate(classes)}
    names = sorted(label_of)
    labels = np.array([number[label_of[name]] for name in names], np.int32)
    groups = np.array([group_of[name] for name in names], np.int64) if group_name else None
    return Listing(names, labels, classes, [str(file), *(str(root / folder) for folder in finder.folders)], groups)


def read_list(file: Path, root: Path, group_column: str | None = None) -> Split:
    """The images that `file` lists, with paths relative to `root`."""
    if not os.access(file, os.R_OK) or not file.is_file():
        raise UserError(f"cannot read the label list {file}. Check its path and rights.")
    try:
        return cached_split(root, f"list {file} {group_column}", lambda: _read_table(file, root, group_column))
    except csv.Error as error:
        raise UserError(f"cannot read {file} as a table: {error}. Look for a quote that is not closed.") from error
