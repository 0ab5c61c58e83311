"""Parse a table (delimited text, JSON, JSON Lines or Parquet) into a header and columns of cells."""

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

SEPARATORS = "\t,;|"  # A table with none of these is separated by spaces.
NO_SEPARATOR = "\x1f"  # The csv module needs a delimiter, and this one leaves each line whole.
COMMENT_STARTS = ("# ", "```")
SAMPLED_ROWS = 200
IMAGE_HEADER = re.compile(r"(image|img|photo|file|path)s?(file|name|path|id)?s?|fname")
ID_HEADER = re.compile(r"id|idcode|name")

Cell = str | tuple[str, ...]
"""A tuple is a list value from JSON or Parquet."""
ImageTest = Callable[[str], bool]
"""Tells whether a cell refers to an image."""


class NotAnImageTableError(UserError):
    """The file is not a table, or it does not list these images."""


class Table(NamedTuple):
    file: Path
    header: list[str]
    """Empty if the table has no header."""
    columns: Sequence[Sequence[Cell]]
    locate: Callable[[int], str]
    """Describes a row's position for error messages, as in "line 7"."""

    def name(self, column: int) -> str:
        """The column's header, or else its number counted from 1."""
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def key(self, column: int) -> str:
        return header_key(self.header[column]) if self.header else ""

    def error(self, row: int, message: str) -> UserError:
        return UserError(f"{self.file}, {self.locate(row)}: {message}")


class _Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped of whitespace, and without trailing empty cells."""
    has_separator: bool

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def header_key(name: str) -> str:
    """A column's name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def mostly_images(cells: Sequence[Cell], is_image: ImageTest) -> bool:
    """Whether at least half of a sample of the cells refer to images. Some files may be missing."""
    sample = cells[:: 1 + len(cells) // SAMPLED_ROWS]
    return 2 * sum(isinstance(cell, str) and is_image(cell) for cell in sample) >= max(1, len(sample))


def to_cell(value: Any) -> Cell:
    if isinstance(value, list):
        return tuple(str(item).strip() for item in value)
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()


def table_from_records(file: Path, records: Iterable[Mapping[str, Cell]], locate: Callable[[int], str]) -> Table:
    columns: dict[str, list[Cell]] = {}
    interned: dict[Cell, Cell] = {}  # A million rows then share a thousand label strings.
    for row, record in enumerate(records):
        for name in record:
            if name not in columns:
                columns[name] = [""] * row
        for name, cells in columns.items():
            cell = record.get(name, "")
            cells.append(interned.setdefault(cell, cell))
    return Table(file, list(columns), list(columns.values()), locate)


def read_text(file: Path) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    from bs4.dammit import UnicodeDammit

    try:
        text = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check its path and permissions.") from error
    if text is None or "\0" in text:
        raise NotAnImageTableError(f"{file} is not a text file. Save it as CSV (UTF-8).")
    return text.rstrip("\x1a")  # The end-of-file mark of DOS tools.


def _parse_rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the rows that are neither empty nor comments."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for fields in reader:
        cells = [field.strip() for field in fields]
        if separator == " ":
            fields = cells = list(filter(None, cells))
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith(COMMENT_STARTS):
            yield _Row(reader.line_num, cells, len(fields) > 1)


def _is_header(cells: list[str]) -> bool:
    """Whether the row has a conventional name for the image column, and no file name."""
    has_name = any(IMAGE_HEADER.fullmatch(key) or ID_HEADER.fullmatch(key) for key in map(header_key, cells))
    return has_name and not any(map(is_image_name, cells))


def _first_data_row(rows: list[_Row], is_image: ImageTest) -> int | None:
    """The index of the first row that refers to an image. The rows above it are titles and the header."""
    rows = rows[:SAMPLED_ROWS]
    for first, (_, cells, has_separator) in enumerate(rows):
        # CelebA's lists start with the number of rows, which may match a file by chance.
        is_row_count = first == 0 and cells[0].isdecimal() and rows[-1].has_separator and not has_separator
        if is_row_count or _is_header(cells):
            continue
        if any(map(is_image_name, cells)):
            return first
        if any(map(is_image, cells)):
            # A row whose id has no file looks like a header, except that it shares its label with later rows.
            later = {cell for row in rows[first:] for cell in enumerate(row.cells)}
            while first and not _is_header(above := rows[first - 1].cells) and later.intersection(enumerate(above)):
                first -= 1
            return first
    return None


def _isolates_image(row: _Row, separator: str, is_image: ImageTest) -> bool:
    if separator == " " and any(cell != cell.strip(SEPARATORS) for cell in row.cells):
        return False  # The spaces only pad another separator, as in `cat, 1.jpg`.
    return row.has_separator and any(map(is_image, row.cells))


def _find_separator(file: Path, text: str, is_image: ImageTest) -> str:
    """The character that separates the image from the other cells. If several do, the header must decide."""
    samples = {separator: list(islice(_parse_rows(text, separator), SAMPLED_ROWS)) for separator in SEPARATORS + " "}
    # Numbers may match files by chance, so file names take precedence over ids, even if their files are missing.
    for test in (lambda cell: is_image_name(cell) and is_image(cell)), is_image_name, is_image:
        if any(2 * sum(any(map(test, row.cells)) for row in rows) > len(rows) for rows in samples.values()):
            break
    headers = {}
    for separator, rows in samples.items():
        first = _first_data_row(rows, test)
        if (
            first is not None
            and 2 * sum(_isolates_image(r, separator, test) for r in rows[first:]) >= len(rows) - first
        ):
            headers[separator] = rows[first - 1].cells if first else []
    if "\t" in headers:  # Unlike the other separators, tabs do not occur in labels.
        return "\t"
    found = [separator for separator in headers if separator != " " and len(headers[separator]) > 1]
    if not found:
        found = [" "] if _is_header(headers.get(" ", [])) else list(headers)
    if len(found) > 1:
        raise UserError(
            f"the columns of {file} may be separated by {found[0]!r} or by {found[1]!r}. "
            "Add a header such as image,label that uses the right separator."
        )
    return found[0] if found else " "


def _join_path(row: _Row) -> _Row:
    """Join the words of a leading path that contains spaces. Its extension shows where it ends."""
    end = next((number for number, cell in enumerate(row.cells, 1) if is_image_name(cell)), 1)
    return row._replace(cells=[" ".join(row.cells[:end]), *row.cells[end:]])


def _spaced_rows(text: str, is_image: ImageTest) -> list[_Row]:
    """Parse a table that is separated by spaces, although its paths may contain spaces too."""
    rows = list(_parse_rows(text, " "))
    has_words_after_path = any(is_image_name(cell) for row in rows for cell in row.cells[:-1])
    if not has_words_after_path and mostly_images([" ".join(row.cells) for row in rows if row.has_separator], is_image):
        return list(_parse_rows(text, NO_SEPARATOR))
    joined = list(map(_join_path, rows))
    first = _first_data_row(joined, is_image) or 0
    return joined if mostly_images([row.cells[0] for row in joined[first:]], is_image) else rows


def _words_are_columns(rows: list[_Row]) -> bool:
    """Whether the words after the path are separate columns, as opposed to one class name."""
    if len({len(row.cells) for row in rows}) > 1:
        return False
    combinations = {tuple(row.cells[1:]) for row in rows}
    columns = [set(cells) for cells in zip(*combinations, strict=True)]
    are_independent = len(combinations) > max(map(len, columns), default=0)
    return are_independent or any(all(map(is_number, cells)) or all(map(is_split_name, cells)) for cells in columns)


def _choose_header(above: list[list[str]]) -> list[str]:
    """Choose among the rows above the data. Titles may precede the header, and a row of units may follow it."""
    recognised = [cells for cells in above if _is_header(cells) and len(cells) >= len(above[-1])]
    return (recognised or above or [[]])[-1]


def _omits_index_name(header: list[str], rows: list[_Row], is_image: ImageTest) -> bool:
    """Whether the header starts at the second column, as R writes it."""
    if len(header) < 2 or any(len(row.cells) != len(header) + 1 for row in rows):
        return False
    shifted = [[row.cells[n + 1] for row in rows] for n, name in enumerate(header) if _is_header([name])]
    # Numeric labels may match files too, but they repeat.
    return not shifted or any(mostly_images(cells, is_image) and 2 * len(set(cells)) > len(cells) for cells in shifted)


def _read_delimited(file: Path, is_image: ImageTest, keep_words_apart: bool, multi_label: bool) -> Table | None:
    text = read_text(file)
    separator = _find_separator(file, text, is_image)
    rows = _spaced_rows(text, is_image) if separator == " " else list(_parse_rows(text, separator))
    if (first := _first_data_row(rows, is_image)) is None:
        return None
    header = _choose_header([row.cells for row in rows[:first]])
    rows = [row for row in rows[first:] if row.cells != header]  # Concatenated tables repeat their header.
    if separator == " " and not keep_words_apart:
        if len(header) > 2 and not _is_header(header) and len({len(row.cells) for row in rows}) > 1:
            raise UserError(
                f"{' '.join(header)!r} in {file} could be a title or a header, and the rows differ in length. "
                "Remove that line, or separate the columns with commas."
            )
        first_cells = [row.cells[0] for row in rows]
        starts_with_path = mostly_images(first_cells, is_image) and not any(map(is_image_name, rows[0].cells[1:]))
        if starts_with_path and len(header) <= 2 and (multi_label or len(header) == 2 or not _words_are_columns(rows)):
            rows = [row._replace(cells=[row.cells[0], " ".join(row.cells[1:])]) if row.cell(1) else row for row in rows]
    width = max(len(row.cells) for row in rows)
    if _omits_index_name(header, rows, is_image):
        header = ["", *header]
    elif len(header) < min(2, width):  # It is a title.
        header = []
    width = max(width, len(header))
    columns = [[row.cell(column) for row in rows] for column in range(width)]
    lines = [row.line for row in rows]
    return Table(file, header and header + [""] * (width - len(header)), columns, lambda row: f"line {lines[row]}")


def _read_records(file: Path) -> list[Any]:
    """Read a Parquet file, a JSON list or JSON Lines."""
    if file.suffix.lower() == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(file).read(use_threads=False).to_pylist()
    text = read_text(file)
    if text.lstrip().startswith("["):
        return json.loads(text)
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise NotAnImageTableError(f"{file}, line {number}: invalid JSON. Write one object per line.") from error
    return records


def read_table(file: Path, is_image: ImageTest, keep_words_apart: bool, multi_label: bool) -> Table | None:
    """Read a table, or return None for text in which no row refers to an image.

    The last two arguments matter only if spaces separate the columns. With `keep_words_apart`, a flag selects a column,
    so each word is one. Otherwise, with `multi_label`, the words after the path are that image's labels.
    """
    try:
        if file.suffix.lower() not in (".json", ".jsonl", ".ndjson", ".parquet"):
            return _read_delimited(file, is_image, keep_words_apart, multi_label)
        records = _read_records(file)
    except csv.Error as error:
        raise NotAnImageTableError(f"cannot read {file} as a table: {error}. Look for an unclosed quote.") from error
    except (ValueError, OSError) as error:
        raise NotAnImageTableError(f"cannot read {file} as a table: {first_line(error)}. Save it as CSV.") from error
    if not all(isinstance(record, dict) for record in records):
        raise NotAnImageTableError(f"{file} does not have a JSON object for each image. Write one object per line.")
    cells = ({name: to_cell(value) for name, value in record.items()} for record in records)
    return table_from_records(file, cells, lambda row: f"row {row + 1}")
