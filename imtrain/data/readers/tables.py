"""From a file to a header and columns of cells: CSV and other text as people save it, JSON Lines and Parquet."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from imtrain.data.readers.folders import is_image_name
from imtrain.data.readers.split import is_number, is_split_name
from imtrain.system.errors import UserError, first_line

SPACES_AFTER_PATH = "path "  # Spaces part the columns, but not the path that comes first.
SEPARATORS = ("\t", ",", ";", "|", SPACES_AFTER_PATH, " ", "\x1f")  # The last one leaves each line whole.
ROWS_TO_LOOK_AT = 200
IMAGE_HEADER = re.compile(r"(image|img|photo|file|path)s?(file|name|path|id)?s?|fname")
ID_HEADER = re.compile(r"id|idcode|name")

Cell = str | tuple[str, ...]
"""A tuple is a list of tags, in a format that has lists."""
NamesImage = Callable[[str], bool]


class NotAListError(UserError):
    """The file is no table of these images."""


class Table(NamedTuple):
    file: Path
    header: list[str]
    """Empty if there is none."""
    columns: Sequence[Sequence[Cell]]
    place: Callable[[int], str]
    """Where a row stands, for a message."""

    def name(self, column: int) -> str:
        """As a flag would name it."""
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def word(self, column: int) -> str:
        return header_word(self.header[column]) if self.header else ""

    def error(self, row: int, message: str) -> UserError:
        return UserError(f"{self.file}, {self.place(row)}: {message}")


def header_word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def mostly_images(cells: Sequence[Cell], names_image: NamesImage) -> bool:
    """Of a sample, since some files may be missing."""
    sample = cells[:: 1 + len(cells) // ROWS_TO_LOOK_AT]
    return 2 * sum(isinstance(cell, str) and names_image(cell) for cell in sample) >= max(1, len(sample))


def has_repeats(cells: Sequence[Cell]) -> bool:
    """As labels have, and images have not."""
    return 2 * len(set(cells)) <= len(cells)


def as_cell(value: Any) -> Cell:
    if isinstance(value, list):
        return tuple(str(item).strip() for item in value)
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()


def table_of_records(file: Path, records: Iterable[Mapping[str, Cell]], place: Callable[[int], str]) -> Table:
    columns: dict[str, list[Cell]] = {}
    seen: dict[Cell, Cell] = {}  # So that a million rows share a thousand labels.
    for row, record in enumerate(records):
        for name in record:
            if name not in columns:
                columns[name] = [""] * row
        for name, cells in columns.items():
            cells.append(seen.setdefault(cell := record.get(name, ""), cell))
    return Table(file, list(columns), list(columns.values()), place)


def read_text(file: Path) -> str:
    from bs4.dammit import UnicodeDammit

    try:
        text = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check its path and rights.") from error
    if text is None or "\0" in text:
        raise NotAListError(f"{file} is not a text file. Save it as CSV (UTF-8).")
    return text.rstrip("\x1a")


class _Row(NamedTuple):
    line: int
    cells: list[str]
    """Trimmed, and without empty ones at the end."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Those that are neither empty nor a comment."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator[-1], skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if separator[-1] == " ":
            cells = list(filter(None, cells))
        if separator == SPACES_AFTER_PATH:  # Only the extension shows where it ends.
            end = next((place + 1 for place, cell in enumerate(cells) if is_image_name(cell)), 1)
            cells[:end] = [" ".join(cells[:end])]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith(("# ", "```")):
            yield _Row(reader.line_num, cells)


def _is_header(cells: list[str]) -> bool:
    words = map(header_word, cells)
    says_so = any(IMAGE_HEADER.fullmatch(word) or ID_HEADER.fullmatch(word) for word in words)
    return says_so and not any(map(is_image_name, cells))


def _first_data_row(rows: list[_Row], names_image: NamesImage) -> int | None:
    """Above it stand the header and any title."""
    for first, row in enumerate(rows):
        is_count = len(row.cells) == 1 < len(rows[-1].cells) and row.cells[0].isdecimal()  # Of the rows to come.
        if not (is_count or _is_header(row.cells)) and any(
            is_image_name(cell) or names_image(cell) for cell in row.cells
        ):
            below = {each for other in rows[first:] for each in enumerate(other.cells)}
            # An id whose file is missing looks like a header, but has a label that other rows have too.
            while first and not any(map(is_image_name, row.cells)) and not _is_header(rows[first - 1].cells):
                if below.isdisjoint(enumerate(rows[first - 1].cells)):
                    break
                first -= 1
            return first
    return None


def _separator(text: str, names_image: NamesImage) -> tuple[str, int] | None:
    """The one that leaves the fullest column of images, and the number of rows above the data."""
    readings = []
    for separator in SEPARATORS:
        rows = list(islice(_rows(text, separator), ROWS_TO_LOOK_AT))
        if (first := _first_data_row(rows, names_image)) is None:
            continue
        width = max(len(row.cells) for row in rows[first:])
        columns = [[row.cell(column) for row in rows[first:]] for column in range(width)]
        found, written = (max(sum(map(test, cells)) for cells in columns) for test in (names_image, is_image_name))
        # In `7;1,0` a comma leaves numbers too, but it does not part the header.
        parts_header = first > 0 and len(rows[first - 1].cells) > 1
        if 2 * max(found, written) >= len(rows) - first:
            readings.append(((found, written, parts_header), separator, first))
    return max(readings, key=lambda reading: reading[0])[1:] if readings else None


def _are_columns(rows: list[_Row]) -> bool:
    """Whether the words after the path, in a list that spaces part, are several columns. Else they are one name."""
    if len({len(row.cells) for row in rows}) > 1:
        return False
    distinct = {tuple(row.cells[1:]) for row in rows}
    columns = [set(cells) for cells in zip(*distinct, strict=True)]
    vary_freely = len(distinct) > max(map(len, columns), default=0)
    return vary_freely or any(all(map(is_number, cells)) or all(map(is_split_name, cells)) for cells in columns)


def _header(above: list[list[str]]) -> list[str]:
    """Titles may stand before it, and a row of units after it."""
    named = [cells for cells in above if _is_header(cells) and len(cells) >= len(above[-1])]
    return (named or above or [[]])[-1]


def _lacks_first_name(header: list[str], rows: list[_Row], names_image: NamesImage) -> bool:
    """Whether a header that is one short starts at the second column, which its name for the images tells."""
    if len(header) < 2 or any(len(row.cells) != len(header) + 1 for row in rows):
        return False
    named = [column for column, name in enumerate(header) if _is_header([name])]
    after = [[row.cells[column + 1] for row in rows] for column in named]
    return not named or any(mostly_images(cells, names_image) and not has_repeats(cells) for cells in after)


def _text_table(file: Path, names_image: NamesImage, names_columns: bool, has_tags: bool) -> Table | None:
    text = read_text(file)
    if (reading := _separator(text, names_image)) is None:
        return None
    separator, first = reading
    rows = list(_rows(text, separator))
    header, rows = _header([row.cells for row in rows[:first]]), rows[first:]
    rows = [row for row in rows if row.cells != header]  # Tables that were joined repeat their header.
    starts_with_path = separator == SPACES_AFTER_PATH and mostly_images([row.cells[0] for row in rows], names_image)
    if starts_with_path and len(header) <= 2 and not names_columns:
        if has_tags or len(header) == 2 or not _are_columns(rows):
            rows = [_Row(line, [path, " ".join(words)] if words else [path]) for line, (path, *words) in rows]
    width = max(len(row.cells) for row in rows)
    if _lacks_first_name(header, rows, names_image):
        header = ["", *header]  # R and others give the first column no name.
    elif len(header) < min(2, width):
        header = []  # It is a title.
    width = max(width, len(header))
    columns = [[row.cell(column) for row in rows] for column in range(width)]
    lines = [row.line for row in rows]
    return Table(file, header and header + [""] * (width - len(header)), columns, lambda row: f"line {lines[row]}")


def _json_records(file: Path) -> list[Any]:
    text = read_text(file)
    if text.lstrip().startswith("["):
        return json.loads(text)
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise NotAListError(f"{file}, line {number}: this is not JSON. Write one object on each line.") from error
    return records


def _parquet_records(file: Path) -> list[Any]:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(file).read(use_threads=False).to_pylist()


def read_table(file: Path, names_image: NamesImage, names_columns: bool, has_tags: bool) -> Table | None:
    """None for text in which no column names images. `names_columns` is whether a flag names one."""
    suffix = file.suffix.lower()
    try:
        if suffix not in (".json", ".jsonl", ".ndjson", ".parquet"):
            return _text_table(file, names_image, names_columns, has_tags)
        records = _parquet_records(file) if suffix == ".parquet" else _json_records(file)
    except csv.Error as error:
        raise NotAListError(f"cannot read {file} as a table: {error}. Look for a quote that is not closed.") from error
    except (ValueError, OSError) as error:
        raise NotAListError(f"cannot read {file} as a table: {first_line(error)}. Save it again, or as CSV.") from error
    if not all(isinstance(record, dict) for record in records):
        raise NotAListError(f"{file} does not hold an object for each image. Write one on each line.")
    cells = ({name: as_cell(value) for name, value in record.items()} for record in records)
    return table_of_records(file, cells, lambda row: f"row {row + 1}")
