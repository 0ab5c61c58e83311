"""Choose a table's image, label, split and group columns, and parse their cells."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from imtrain.config.options import COLUMN_FLAGS, Options
from imtrain.data.readers.folders import is_image_name
from imtrain.data.readers.split import (
    NO_CLASS,
    content_digest,
    is_number,
    is_split_name,
    normal_name,
    normal_number,
    sorted_classes,
    split_of,
)
from imtrain.data.readers.tables import ID_HEADER, IMAGE_HEADER, Cell, ImageTest, Table, header_key, mostly_images
from imtrain.system.errors import UserError, join_first_few

# These patterns match the result of `header_key`.
LABEL_HEADER = re.compile(r"labels?")
OTHER_LABEL_HEADER = re.compile(r"(class|category|label)(name|id)?|cls|classes|targets?|tags?|predictionstring")
INDEX_HEADER = re.compile(r"|index|unnamed\d+|indexlevel\d+")
SPLIT_HEADER = re.compile(r"(data)?split|partition|subset")
BOOLEAN_SPLIT_HEADER = re.compile(r"is(train|val|test).*|train(ing)?|val(id|idation)?|test(ing)?")
BOXES_HEADER, WORDS_PER_BOX = "predictionstring", 5  # In Kaggle's ImageNet, a bounding box follows each class.

LABEL_SEPARATOR = re.compile(r"[,;|]")
MISSING_VALUE = re.compile(r"|-|\[\]|#?n/?a|nan|null|-?inf", re.IGNORECASE)
FORMULA_ERROR = re.compile(r"#.+[!?]")
THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")
TRUE, FALSE = ("1", "true", "yes", "x"), ("0", "-1", "false", "no", "")

Labels = tuple[str, ...]
"""The class names of one image."""


class NoLabelsError(UserError):
    """The table lists images but does not label them."""


class Columns(NamedTuple):
    """The index of the column that has each role."""

    image: int | None
    labels: list[int]
    """Multiple columns are 0/1 columns, one per class. If there is none, each image's folder is its class."""
    split: int | None
    group: int | None

    def describe(self, table: Table) -> str:
        roles: dict[str, Sequence[int | None]] = {
            "images": [self.image],
            "labels": self.labels,
            "splits": [self.split],
            "groups": [self.group],
        }
        names = {role: [table.name(c) for c in columns if c is not None] for role, columns in roles.items()}
        items = [f"{role}: {join_first_few(each)}" for role, each in names.items() if each]
        return "; ".join(items if self.labels else [*items, "labels: each image's folder"])


def table_cache_key(opt: Options) -> str:
    """The options that affect how a table is read, as part of its key in the index."""
    columns = [getattr(opt, name) for name in COLUMN_FLAGS]
    return repr([*columns, opt.multi_label, "multi_label" in opt.given, bool(opt.classes)])


def normal_label(cell: str) -> str:
    return normal_number(normal_name(" ".join(cell.split())))


def is_label_header(key: str) -> bool:
    return bool(LABEL_HEADER.fullmatch(key) or OTHER_LABEL_HEADER.fullmatch(key))


def _is_one_of(cell: Cell, values: tuple[str, ...]) -> bool:
    return isinstance(cell, str) and normal_number(cell).lower() in values


def is_boolean_column(table: Table, column: int) -> bool:
    return all(_is_one_of(cell, TRUE + FALSE) for cell in set(table.columns[column]))


def _describe(table: Table, columns: Iterable[int]) -> str:
    """List columns for an error message, each with its first cell."""
    return join_first_few([f"{table.name(column)} ({table.columns[column][0]!r:.30})" for column in columns], 12)


def _ambiguous(table: Table, columns: list[int], role: str) -> UserError:
    return UserError(
        f"{table.file}: the {role} column could be any of {_describe(table, columns)}. Choose with --{role}_column."
    )


def _find_column(table: Table, wanted: str, flag: str) -> int:
    """The column that a flag selects, by its header or its number."""
    columns = range(len(table.columns))
    found = [c for c in columns if table.header and table.header[c] == wanted]
    found = found or [c for c in columns if table.key(c) and table.key(c) == header_key(wanted)]
    if len(found) > 1:
        raise UserError(f"{table.file} has {len(found)} columns called {wanted!r}. Pass a column number to {flag}.")
    if found:
        return found[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(columns):
        return int(wanted) - 1
    raise UserError(f"{table.file} has no column {wanted!r} for {flag}. It has {_describe(table, columns)}.")


def _with_header(table: Table, columns: Iterable[int], pattern: re.Pattern[str]) -> list[int]:
    return [column for column in columns if table.header and pattern.fullmatch(table.key(column))]


def choose_image_column(table: Table, opt: Options, is_image: ImageTest) -> int | None:
    """Choose the image column. Numbers may match files by chance, so file extensions and headers take precedence."""
    if opt.image_column:
        return _find_column(table, opt.image_column, "--image_column")
    labels = [_find_column(table, name, "--label_column") for name in opt.label_column or []]
    columns = [c for c in range(len(table.columns)) if c not in labels and not is_label_header(table.key(c))]
    found = [column for column in columns if mostly_images(table.columns[column], is_image)]
    with_extension = [column for column in columns if mostly_images(table.columns[column], is_image_name)]
    named = _with_header(table, columns, IMAGE_HEADER)
    if expected := {*with_extension, *named, *_with_header(table, columns, ID_HEADER)}:
        # If the files of these columns are missing, no other column may take their place.
        found = [column for column in found if column in expected] or with_extension
    for preferred in with_extension, named, set(columns).difference(_with_header(table, columns, INDEX_HEADER)):
        found = [column for column in found if column in preferred] or found
    if len(found) > 1:
        raise _ambiguous(table, found, "image")
    return found[0] if found else None


def _choose_split_column(table: Table, free: list[int]) -> int | None:
    booleans = [column for column in free if is_boolean_column(table, column)]
    # In a table with a 0/1 column per class, `train` is a class.
    are_classes = len(free) > 1 and booleans == free and not _with_header(table, free, LABEL_HEADER)

    def has_splits(column: int) -> bool:
        cells, key = set(table.columns[column]) - {""}, table.key(column)
        if SPLIT_HEADER.fullmatch(key):
            return True
        if column in booleans:
            return bool(BOOLEAN_SPLIT_HEADER.fullmatch(key)) and (key.startswith("is") or not are_classes)
        named = {split_of(cell) for cell in cells if isinstance(cell, str) and is_split_name(cell)}
        are_splits = len(named) > 1 or all(isinstance(cell, str) and split_of(cell) for cell in cells)
        return are_splits and not is_label_header(key)

    found = list(filter(has_splits, free))
    if len(found) > 1:
        raise _ambiguous(table, found, "split")
    return found[0] if found else None


def _choose_label_columns(table: Table, free: list[int], multi_label: bool) -> list[int]:
    if len(free) <= 1:
        return free
    named = _with_header(table, free, LABEL_HEADER) or _with_header(table, free, OTHER_LABEL_HEADER)
    are_boolean = table.header and all(is_boolean_column(table, column) for column in free)
    if len(named) == 1 and not (are_boolean and multi_label):
        return named
    if are_boolean:
        return free
    raise _ambiguous(table, named or free, "label")


def _is_row_id(table: Table, column: int) -> bool:
    """Whether a column has row numbers, ids or further file names, which cannot be labels."""
    cells = table.columns[column]
    if not table.header:
        return False
    is_named = any(pattern.fullmatch(table.key(column)) for pattern in (INDEX_HEADER, IMAGE_HEADER, ID_HEADER))
    return is_named and len(set(cells)) == len(cells)


def choose_columns(table: Table, opt: Options, image: int | None) -> Columns:
    """Choose the other columns once the image column is known. docs/tables.md lists the rules."""
    labels = [_find_column(table, name, "--label_column") for name in opt.label_column or []]
    split = _find_column(table, opt.split_column, "--split_column") if opt.split_column else None
    group = _find_column(table, opt.group_column, "--group_column") if opt.group_column else None
    taken = [column for column in (image, *labels, split, group) if column is not None]
    if len(set(taken)) < len(taken):
        raise UserError(f"one column of {table.file} is used for two purposes. Check the --*_column flags.")
    if image and not table.header and all(cell == str(n) for n, cell in enumerate(table.columns[0], 1)):
        taken.append(0)  # Row numbers.
    free = [c for c, cells in enumerate(table.columns) if c not in taken and any(cells) and not _is_row_id(table, c)]
    if split is None:
        split = _choose_split_column(table, free)
    labels = labels or _choose_label_columns(table, [column for column in free if column != split], opt.multi_label)
    return Columns(image, labels, split, group)


def read_splits(table: Table, column: int) -> list[str]:
    """Each row's split. In a boolean column, true means validation unless the header names another split."""
    key, cells = table.key(column), table.columns[column]
    if is_boolean_column(table, column) and not SPLIT_HEADER.fullmatch(key):
        if_true = next((split for split in ("train", "test") if key.removeprefix("is").startswith(split)), "val")
        if_false = "val" if if_true == "train" else "train"
        true_cells = {cell for cell in set(cells) if _is_one_of(cell, TRUE)}
        return [if_true if cell in true_cells else if_false for cell in cells]
    splits = {}
    for cell in dict.fromkeys(cells):
        split = isinstance(cell, str) and (split_of(cell) or {"true": "val", "false": "train"}.get(cell.lower()))
        if not split:
            raise table.error(
                cells.index(cell),
                f"{cell!r} in the column {table.name(column)} is not a split. Write train, val or test. "
                "If this is not the split column, rename it or pass --split_column.",
            )
        splits[cell] = split
    return [splits[cell] for cell in cells]


def read_groups(cells: Sequence[Cell]) -> list[int]:
    """A hash of each row's group, or 0 for an empty cell."""
    hashes = {
        cell: 0 if MISSING_VALUE.fullmatch(str(cell)) else content_digest(normal_label(str(cell)).casefold().encode())
        for cell in set(cells)
    }
    return [hashes[cell] for cell in cells]


def _split_at_punctuation(cell: str) -> list[str]:
    return [piece for piece in map(str.strip, LABEL_SEPARATOR.split(cell.strip("[]"))) if piece]


def _parse_list(cell: Cell) -> Labels | None:
    """The items of a list value, or of a list as pandas and NumPy print it: ['a', 'b']."""
    if isinstance(cell, tuple):
        return cell
    if not (cell.startswith(("['", '["')) and cell.endswith("]")):
        return None
    return tuple(single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell))


def _parse_multi_hot(cells: Collection[Cell]) -> dict[Cell, Labels] | None:
    """If all cells are 0/1 vectors of the same length, return the positions of each cell's ones."""
    vectors = {}
    for cell in cells:
        if isinstance(cell, str) and is_number(cell):  # `1,0` has a decimal comma.
            return None
        values = cell if isinstance(cell, tuple) else " ".join(_split_at_punctuation(cell)).split()
        vectors[cell] = list(map(normal_number, values))
        if len(values) < 2 or not set(vectors[cell]) <= {"0", "1"}:
            return None
    if len(set(map(len, vectors.values()))) != 1:
        return None
    return {cell: tuple(str(n) for n, value in enumerate(vector) if value == "1") for cell, vector in vectors.items()}


def _split_labels(cells: Collection[str]) -> dict[str, list[str]]:
    """Split each cell at punctuation and spaces.

    In a table that uses punctuation, `golden retriever` stays one label unless its words are labels too.
    """
    pieces = {cell: _split_at_punctuation(cell) for cell in cells}
    delimited = {piece for each in pieces.values() if len(each) > 1 for piece in each}
    known = {piece for each in pieces.values() for piece in each}

    def split_at_spaces(piece: str) -> list[str]:
        words = piece.split()
        is_one_name = delimited and (piece in delimited or known.isdisjoint(words)) and not known.issuperset(words)
        return [piece] if is_one_name else words

    return {cell: [label for piece in each for label in split_at_spaces(piece)] for cell, each in pieces.items()}


def _find_multi_label_cell(labels: Collection[str], header: str) -> str | None:
    """Return a cell that looks like multiple labels, as opposed to one name of several words."""
    words = {label: " ".join(_split_at_punctuation(label)).split() for label in labels if not is_number(label)}
    compound = [label for label in words if len(words[label]) > 1]
    for label in compound:
        are_labels = all(word in labels for word in words[label]) or all(map(is_number, words[label]))
        if are_labels or re.search(r"[;|]|\S,\S", label) or header == "tags":
            return label
    # In class names, a word keeps its distance from the start or from the end. In lists of labels, it moves.
    positions: dict[str, set[tuple[int, int]]] = {}
    for each in words.values():
        for position, word in enumerate(each):
            positions.setdefault(word, set()).add((position, len(each) - position))
    if len(words) < len(positions):
        return None
    moving = {word for word, found in positions.items() if all(len(set(end)) > 1 for end in zip(*found, strict=True))}
    return next((label for label in compound if moving & set(words[label])), None)


def _parse_text_cells(table: Table, column: int, texts: list[str], opt: Options, is_long: bool) -> dict[str, list[str]]:
    """The class names in each distinct text of the label column."""
    cells = table.columns[column]
    for cell in texts:
        if FORMULA_ERROR.fullmatch(cell):
            raise table.error(cells.index(cell), f"{cell} is a spreadsheet error, not a label. Fix the cell.")
        if THOUSANDS.fullmatch(cell) and not opt.multi_label:
            raise table.error(cells.index(cell), f"the number {cell!r} is ambiguous. Write it without separators.")
    if table.key(column) == BOXES_HEADER:
        return {cell: cell.split()[::WORDS_PER_BOX][: None if opt.multi_label else 1] for cell in texts}
    if opt.multi_label:
        return {cell: [cell] for cell in texts} if is_long else _split_labels(texts)
    cell_of = {normal_label(cell): cell for cell in texts}
    if "multi_label" not in opt.given and (suspect := _find_multi_label_cell(cell_of, table.key(column))):
        raise table.error(
            cells.index(cell_of[suspect]),
            f"{suspect!r} looks like multiple labels. Pass --multi_label, or --no_multi_label if it is one class.",
        )
    return {cell: [cell] for cell in texts}


def _read_label_column(table: Table, column: int, opt: Options, is_long: bool) -> list[Labels]:
    cells = table.columns[column]
    filled = [cell for cell in dict.fromkeys(cells) if cell and not MISSING_VALUE.fullmatch(str(cell))]
    names: Mapping[Any, Sequence[str]] | None = _parse_multi_hot(filled)
    if names is None:
        lists = {cell: items for cell in filled if (items := _parse_list(cell)) is not None}
        texts = [str(cell) for cell in filled if cell not in lists]
        names = lists | _parse_text_cells(table, column, texts, opt, is_long)
    labels = {cell: tuple(map(normal_label, each)) for cell, each in names.items()}
    return [labels.get(cell, ()) for cell in cells]


def _read_class_columns(table: Table, columns: list[int]) -> list[Labels]:
    """Read a table that has a 0/1 column for each class."""
    is_set = np.zeros((len(table.columns[0]), len(columns)), bool)
    has_zeros = any(_is_one_of(cell, ("0",)) for column in columns for cell in set(table.columns[column]))
    # A table that has both 0 and -1 uses -1 for "uncertain".
    allowed = tuple(value for value in TRUE + FALSE if not (has_zeros and value == "-1"))
    for number, column in enumerate(columns):
        cells = table.columns[column]
        for cell in dict.fromkeys(cells):
            if not _is_one_of(cell, allowed):
                message = f"{cell!r} in the column {table.name(column)} is neither 0 nor 1."
                raise table.error(cells.index(cell), f"{message} Fix the cell, or omit the column.")
        true_cells = {cell for cell in set(cells) if _is_one_of(cell, TRUE)}
        is_set[:, number] = [cell in true_cells for cell in cells]
    names = np.array(column_classes(table, columns), object)
    distinct, row_of = np.unique(is_set, axis=0, return_inverse=True)
    labels = [tuple(names[row]) for row in distinct]
    return [labels[row] for row in row_of.reshape(-1).tolist()]


def column_classes(table: Table, columns: list[int]) -> Labels:
    """The classes that the headers of 0/1 label columns name. A single label column names none."""
    return tuple(normal_label(table.name(column)) for column in columns) if len(columns) > 1 else ()


def read_labels(table: Table, columns: list[int], opt: Options, is_long: bool = False) -> list[Labels]:
    """Each row's labels: at most one without --multi_label. A table that `is_long` has a row for each label."""
    if len(columns) > 1:
        rows = _read_class_columns(table, columns)
    else:
        rows = _read_label_column(table, columns[0], opt, is_long)
    for row, labels in enumerate([] if opt.multi_label else rows):
        if len(labels) > 1:
            names = " and ".join(labels)
            raise table.error(row, f"the image is labelled {names}. Pass --multi_label, or another --label_column.")
    return rows


def check_spelling(classes: list[str], table: Table) -> None:
    """Raise an error for two classes that differ only in letter case or a final full stop, which is probably a typo."""
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise UserError(
                f"{table.file} has both {other!r} and {name!r}. Use one spelling, or list both in --classes."
            )


def classes_in(rows: Iterable[Labels]) -> list[str]:
    return sorted_classes(name for labels in set(rows) for name in labels)


def encode_labels(rows: Sequence[Labels], classes: list[str], multi_label: bool) -> np.ndarray:
    """Convert class names to the array that `Split.labels` describes."""
    label_of = {name: label for label, name in enumerate(classes)}
    row_of = {names: row for row, names in enumerate(set(rows))}
    distinct = np.full((len(row_of), max(1, *map(len, row_of))), NO_CLASS, np.int32)
    for names, row in row_of.items():
        labels = sorted({label_of[name] for name in names}, reverse=True)
        distinct[row, : len(labels)] = labels
    encoded = distinct[[row_of[names] for names in rows]]
    return encoded if multi_label else np.ascontiguousarray(encoded[:, 0])
