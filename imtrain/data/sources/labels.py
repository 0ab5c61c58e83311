"""From a table's cells to classes: one name, tags in a cell, or columns of 0 and 1."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from imtrain.data.sources.files import digest_of
from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.split import NO_CLASS, is_number, normal_name, plain_number, sorted_classes
from imtrain.data.sources.tables import Cell, Table
from imtrain.system.errors import UserError

BOXES_HEADER = "predictionstring"  # Kaggle's ImageNet: the class, followed by bounding boxes.
EMPTY = re.compile(r"|-|#?n/?a|nan|null|-?inf", re.IGNORECASE)
FORMULA_ERROR = re.compile(r"#.+[!?]")
THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")
TAG_MARKS = re.compile(r"[,;|]")
YES, NO = ("1", "true", "yes", "x"), ("0", "-1", "false", "no", "")

Tags = tuple[str, ...]
"""One image's classes."""


def plain_label(cell: str) -> str:
    return plain_number(normal_name(" ".join(cell.split())))


def says_yes(cell: Cell) -> bool:
    return isinstance(cell, str) and plain_number(cell).lower() in YES


def is_yes_or_no(cell: Cell) -> bool:
    return isinstance(cell, str) and plain_number(cell).lower() in YES + NO


def _pieces(cell: str) -> list[str]:
    """Between the marks. pandas writes a list as ['a', 'b']."""
    if cell.startswith("[") and cell.endswith("]"):
        cell = re.sub(r"['\"]\s+['\"]", ",", cell[1:-1])
    return [piece for piece in (each.strip(" '\"") for each in TAG_MARKS.split(cell)) if piece]


def _tags_in(cells: Collection[str]) -> dict[str, list[str]]:
    """Spaces part tags too. But where a table has other marks, `golden retriever` is one tag, as its words are none."""
    pieces = {cell: _pieces(cell) for cell in cells}
    has_marks = any(len(each) > 1 or cell.startswith(("['", '["')) for cell, each in pieces.items())
    between_marks = {piece for each in pieces.values() if len(each) > 1 for piece in each}
    known = {piece for each in pieces.values() for piece in each}

    def parted(piece: str) -> list[str]:
        words = piece.split()
        is_name = has_marks and (piece in between_marks or known.isdisjoint(words)) and not known.issuperset(words)
        return [piece] if is_name else words

    return {cell: [tag for piece in each for tag in parted(piece)] for cell, each in pieces.items()}


def _cell_of_tags(labels: Collection[str], header: str) -> str | None:
    """One that seems to hold several tags. Names of several words are not made of other labels, in any order."""
    words = {label: " ".join(_pieces(label)).split() for label in labels if not is_number(label)}
    several = [label for label in words if len(words[label]) > 1]
    for label in several:
        are_labels = all(word in labels for word in words[label]) or all(map(is_number, words[label]))
        if are_labels or re.search(r"[;|]|^\[|\S,\S", label) or header == "tags":
            return label
    places: dict[str, set[tuple[int, int]]] = {}
    for each in words.values():
        for place, word in enumerate(each):
            places.setdefault(word, set()).add((place, len(each) - place))
    # A word of a name keeps its distance from the start or from the end.
    moving = {word for word, found in places.items() if all(len(set(side)) > 1 for side in zip(*found, strict=True))}
    return next((label for label in several if moving & set(words[label])), None) if len(words) >= len(places) else None


def _from_one_column(table: Table, column: int, flags: SourceFlags) -> list[Tags]:
    cells = table.columns[column]
    meanings = {cell: cell for cell in set(cells) if isinstance(cell, tuple)}
    texts = [cell for cell in dict.fromkeys(cells) if isinstance(cell, str)]
    for cell in texts:
        if FORMULA_ERROR.fullmatch(cell):
            raise table.error(cells.index(cell), f"{cell} is no label. Mend the cell.")
        if THOUSANDS.fullmatch(cell) and not flags.multi_label:
            raise table.error(cells.index(cell), f"the label {cell!r} can be read in two ways. Write plain digits.")
    filled = [cell for cell in texts if not EMPTY.fullmatch(cell)]
    if table.word(column) == BOXES_HEADER:
        words = {cell: cell.split()[:1] for cell in filled}
    elif flags.multi_label:
        words = _tags_in(filled)
    else:
        words = {cell: _pieces(cell) if re.fullmatch(r"\[['\"][^,]*['\"]\]", cell) else [cell] for cell in filled}
        labels = {plain_label(each[0]): cell for cell, each in words.items()}
        if not flags.keeps_cells_whole and (suspect := _cell_of_tags(labels, table.word(column))):
            raise table.error(
                cells.index(labels[suspect]),
                f"{suspect!r} seems to be several tags. Give --multi_label, or --no_multi_label if it is one class.",
            )
    tags: dict[Cell, Tags] = {cell: tuple(map(plain_label, each)) for cell, each in (words | meanings).items()}  # type: ignore[operator]
    return [tags.get(cell, ()) for cell in cells]


def _from_switches(table: Table, columns: list[int]) -> list[Tags]:
    is_set = np.zeros((len(table.columns[0]), len(columns)), bool)
    for number, column in enumerate(columns):
        cells = table.columns[column]
        values = {cell: plain_number(str(cell)) for cell in dict.fromkeys(cells)}
        # Beside 0, a -1 stands for a doubt.
        odd = [c for c, value in values.items() if not is_yes_or_no(c) or (value == "-1" and "0" in values.values())]
        if odd:
            message = f"{odd[0]!r} in the column {table.name(column)} is neither 0 nor 1. Check --label_column."
            raise table.error(cells.index(odd[0]), message)
        yes = set(filter(says_yes, values))
        is_set[:, number] = [cell in yes for cell in cells]
    names = np.array(switch_classes(table, columns), object)
    distinct, row_of = np.unique(is_set, axis=0, return_inverse=True)
    tags = [tuple(names[row]) for row in distinct]
    return [tags[row] for row in row_of.reshape(-1).tolist()]


def switch_classes(table: Table, columns: list[int]) -> list[str]:
    return [plain_label(table.name(column)) for column in columns]


def read_tags(table: Table, columns: list[int], flags: SourceFlags) -> list[Tags]:
    """For each row. Without --multi_label, there is one tag or none."""
    rows = _from_switches(table, columns) if len(columns) > 1 else _from_one_column(table, columns[0], flags)
    if (
        not flags.multi_label
        and (several := next((row for row, tags in enumerate(rows) if len(tags) > 1), None)) is not None
    ):
        raise table.error(
            several, f"the image is {' and '.join(rows[several])}. Give --multi_label, or another --label_column."
        )
    return rows


def read_groups(cells: Sequence[Cell]) -> list[int]:
    """0 for an image that belongs to no group."""
    numbers = {
        cell: 0 if EMPTY.fullmatch(str(cell)) else digest_of(plain_label(str(cell)).casefold().encode())
        for cell in set(cells)
    }
    return [numbers[cell] for cell in cells]


def find_classes(rows: Iterable[Tags], table: Table) -> list[str]:
    classes = sorted_classes(name for tags in set(rows) for name in tags)
    spelling: dict[str, str] = {}
    for name in classes:
        if (other := spelling.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            raise UserError(f"{table.file} has both {other!r} and {name!r}. Spell them alike, or rename one class.")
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
