"""Choose a table's columns of images, labels, splits and groups, and turn its cells into classes."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from imtrain.config.options import Options
from imtrain.data.readers.folders import is_image_name
from imtrain.data.readers.split import (
    NO_CLASS,
    digest_of,
    is_number,
    is_split_name,
    keeps_cells_whole,
    normal_name,
    plain_number,
    sorted_classes,
    split_of,
)
from imtrain.data.readers.tables import (
    ID_HEADER,
    IMAGE_HEADER,
    Cell,
    NamesImage,
    Table,
    has_repeats,
    header_word,
    mostly_images,
)
from imtrain.system.errors import UserError, some_of

# Tell several tags in a cell from a name of several words.


TAG_MARKS = re.compile(r"[,;|]")


def _pieces(cell: str) -> list[str]:
    return [piece for piece in map(str.strip, TAG_MARKS.split(cell.strip("[]"))) if piece]


def quoted_list(cell: str) -> tuple[str, ...] | None:
    """As pandas and NumPy print one: ['a', 'b']."""
    if not (cell.startswith(("['", '["')) and cell.endswith("]")):
        return None
    return tuple(single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell))


def vectors_in(cells: Collection[Cell]) -> dict[Cell, tuple[str, ...]] | None:
    """If each cell is a row of 0 and 1, all of one length: the places of its ones, counted from 0."""
    rows = {}
    for cell in cells:
        values = cell if isinstance(cell, tuple) else [cell] if is_number(cell) else " ".join(_pieces(cell)).split()
        rows[cell] = list(map(plain_number, values))
        if len(values) < 2 or not set(rows[cell]) <= {"0", "1"}:
            return None
    if len(set(map(len, rows.values()))) != 1:
        return None
    return {cell: tuple(str(place) for place, value in enumerate(row) if value == "1") for cell, row in rows.items()}


def tags_in(cells: Collection[str]) -> dict[str, list[str]]:
    """Spaces part tags too. But where a table has other marks, `golden retriever` is one tag, as its words are none."""
    pieces = {cell: _pieces(cell) for cell in cells}
    has_marks = any(len(each) > 1 for each in pieces.values())
    between_marks = {piece for each in pieces.values() if len(each) > 1 for piece in each}
    known = {piece for each in pieces.values() for piece in each}

    def parted(piece: str) -> list[str]:
        words = piece.split()
        is_name = has_marks and (piece in between_marks or known.isdisjoint(words)) and not known.issuperset(words)
        return [piece] if is_name else words

    return {cell: [tag for piece in each for tag in parted(piece)] for cell, each in pieces.items()}


def cell_of_tags(labels: Collection[str], header: str) -> str | None:
    """One that seems to hold several tags. Names of several words are not made of other labels, in any order."""
    words = {label: " ".join(_pieces(label)).split() for label in labels if not is_number(label)}
    several = [label for label in words if len(words[label]) > 1]
    for label in several:
        are_labels = all(word in labels for word in words[label]) or all(map(is_number, words[label]))
        if are_labels or re.search(r"[;|]|\S,\S", label) or header == "tags":
            return label
    places: dict[str, set[tuple[int, int]]] = {}
    for each in words.values():
        for place, word in enumerate(each):
            places.setdefault(word, set()).add((place, len(each) - place))
    # A word of a name keeps its distance from the start or from the end.
    moving = {word for word, found in places.items() if all(len(set(side)) > 1 for side in zip(*found, strict=True))}
    return next((label for label in several if moving & set(words[label])), None) if len(words) >= len(places) else None


# From a table's cells to classes: one name, tags in a cell, or columns of 0 and 1.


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


def _names_in_texts(table: Table, column: int, texts: list[str], opt: Options, is_long: bool) -> dict[str, list[str]]:
    cells = table.columns[column]
    for cell in texts:
        if FORMULA_ERROR.fullmatch(cell):
            raise table.error(cells.index(cell), f"{cell} is no label. Mend the cell.")
        if THOUSANDS.fullmatch(cell) and not opt.multi_label:
            raise table.error(cells.index(cell), f"the label {cell!r} can be read in two ways. Write plain digits.")
    if table.word(column) == BOXES_HEADER:
        return {cell: cell.split()[::WORDS_PER_BOX][: None if opt.multi_label else 1] for cell in texts}
    if opt.multi_label and not is_long:
        return tags_in(texts)
    labels = {plain_label(cell): cell for cell in texts}
    if not (opt.multi_label or keeps_cells_whole(opt)) and (suspect := cell_of_tags(labels, table.word(column))):
        raise table.error(
            cells.index(labels[suspect]),
            f"{suspect!r} seems to be several tags. Give --multi_label, or --no_multi_label if it is one class.",
        )
    return {cell: [cell] for cell in texts}


def _from_one_column(table: Table, column: int, opt: Options, is_long: bool) -> list[Tags]:
    cells = table.columns[column]
    filled = [cell for cell in dict.fromkeys(cells) if cell and (isinstance(cell, tuple) or not EMPTY.fullmatch(cell))]
    names: Mapping[Any, Sequence[str]] | None = vectors_in(filled)
    if names is None:
        lists = {cell: cell if isinstance(cell, tuple) else quoted_list(cell) for cell in filled}
        texts = [str(cell) for cell in filled if lists[cell] is None]
        names = {cell: each for cell, each in lists.items() if each} | _names_in_texts(
            table, column, texts, opt, is_long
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


def read_tags(table: Table, columns: list[int], opt: Options, is_long: bool = False) -> list[Tags]:
    """For each row. Without --multi_label, there is one tag or none. A table that `is_long` has a row for each tag."""
    rows = _from_switches(table, columns) if len(columns) > 1 else _from_one_column(table, columns[0], opt, is_long)
    for row, tags in enumerate([] if opt.multi_label else rows):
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


# Which of a table's columns holds the images, the labels, the splits and the groups. The header or a flag decides.


LABEL_HEADER = re.compile(r"labels?")
OTHER_LABEL_HEADER = re.compile(r"(class|category|label)(name|id)?|cls|classes|targets?|tags?|predictionstring")
INDEX_HEADER = re.compile(r"|index|unnamed\d+|indexlevel\d+")
SPLIT_HEADER = re.compile(r"(data)?split|partition|subset")
SPLIT_SWITCH_HEADER = re.compile(r"is(train|val|test).*|train(ing)?|val(id|idation)?|test(ing)?")


class NoLabelsError(UserError):
    """The table names images, and says nothing about their classes."""


class Columns(NamedTuple):
    image: int | None
    labels: list[int]
    """Several are 0/1 columns. With none, each image's folder is its class."""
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
        parts = [f"{role}: {some_of(each)}" for role, each in names.items() if each]
        return "; ".join(parts if self.labels else [*parts, "labels: each image's folder"])


def is_label_header(word: str) -> bool:
    return bool(LABEL_HEADER.fullmatch(word) or OTHER_LABEL_HEADER.fullmatch(word))


def _listed(table: Table, columns: Iterable[int]) -> str:
    return some_of([f"{table.name(column)} ({table.columns[column][0]!r:.30})" for column in columns], 12)


def _named(table: Table, wanted: str, flag: str) -> int:
    columns = range(len(table.columns))
    found = [c for c in columns if table.header and table.header[c] == wanted]
    found = found or [c for c in columns if table.word(c) and table.word(c) == header_word(wanted)]
    if len(found) > 1:
        raise UserError(f"{table.file} has {len(found)} columns called {wanted!r}. Give {flag} a number.")
    if found:
        return found[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(columns):
        return int(wanted) - 1
    raise UserError(f"{table.file} has no column {wanted!r} for {flag}. It has {_listed(table, columns)}.")


def _with_header(table: Table, columns: Iterable[int], pattern: re.Pattern[str]) -> list[int]:
    return [column for column in columns if table.header and pattern.fullmatch(table.word(column))]


def image_column(table: Table, opt: Options, names_image: NamesImage) -> int | None:
    """A number may name a file by chance, so the header and a written extension go before it."""
    if opt.image_column:
        return _named(table, opt.image_column, "--image_column")
    labels = [_named(table, name, "--label_column") for name in opt.label_column or []]
    columns = [c for c in range(len(table.columns)) if c not in labels and not is_label_header(table.word(c))]
    fitting = [column for column in columns if mostly_images(table.columns[column], names_image)]
    written = [column for column in columns if mostly_images(table.columns[column], is_image_name)]
    headed, ids = _with_header(table, columns, IMAGE_HEADER), _with_header(table, columns, ID_HEADER)
    if written or headed or ids:  # If their files are missing, no other column takes their place.
        fitting = [column for column in fitting if column in (*written, *headed, *ids)] or written
    index = _with_header(table, columns, INDEX_HEADER)
    preferences: list[Callable[[int], bool]] = [
        lambda column: column in written and column in headed,
        lambda column: column in written,
        lambda column: column in headed,
        lambda column: column not in index,
        lambda column: not has_repeats(table.columns[column]),
    ]
    for is_preferred in preferences:
        fitting = list(filter(is_preferred, fitting)) or fitting
    if len(fitting) > 1:
        raise UserError(
            f"{table.file}: {_listed(table, fitting)} may each be the image. Say which with --image_column."
        )
    return fitting[0] if fitting else None


def _split_column(table: Table, free: list[int]) -> int | None:
    are_switches = {column: all(map(is_yes_or_no, set(table.columns[column]))) for column in free}

    def states_splits(column: int) -> bool:
        cells, word = set(table.columns[column]) - {""}, table.word(column)
        if are_switches[column] and not SPLIT_HEADER.fullmatch(word):
            # Among other columns of 0 and 1, `train` is a class.
            is_class = len(free) > 1 and all(are_switches.values()) and not _with_header(table, free, LABEL_HEADER)
            return bool(SPLIT_SWITCH_HEADER.fullmatch(word)) and (word.startswith("is") or not is_class)
        plain = {split_of(cell) for cell in cells if isinstance(cell, str) and is_split_name(cell)}
        are_splits = len(plain) > 1 or all(isinstance(cell, str) and split_of(cell) for cell in cells)
        return bool(SPLIT_HEADER.fullmatch(word)) or (are_splits and not is_label_header(word))

    found = list(filter(states_splits, free))
    if len(found) > 1:
        raise UserError(f"{table.file}: {_listed(table, found)} may each be the split. Say which with --split_column.")
    return found[0] if found else None


def _say_the_same(table: Table, columns: list[int]) -> bool:
    """As a class's number and its name do."""
    rows = set(zip(*(table.columns[column] for column in columns), strict=True))
    return all(len(set(cells)) == len(rows) for cells in zip(*rows, strict=True))


def _label_columns(table: Table, free: list[int], opt: Options) -> list[int]:
    if len(free) <= 1:
        return free
    named = _with_header(table, free, LABEL_HEADER) or _with_header(table, free, OTHER_LABEL_HEADER)
    are_switches = table.header and all(all(map(is_yes_or_no, set(table.columns[column]))) for column in free)
    if named and _say_the_same(table, named) and not (are_switches and opt.multi_label):
        return named[:1]
    if are_switches:
        return free
    raise UserError(
        f"{table.file}: {_listed(table, named or free)} may each be the label. Say which with --label_column, "
        "or give it several columns of 0 and 1."
    )


def choose_columns(table: Table, opt: Options, image: int | None) -> Columns:
    labels = [_named(table, name, "--label_column") for name in opt.label_column or []]
    split = _named(table, opt.split_column, "--split_column") if opt.split_column else None
    group = _named(table, opt.group_column, "--group_column") if opt.group_column else None
    taken = [column for column in (image, *labels, split, group) if column is not None]
    if len(set(taken)) < len(taken):
        raise UserError(f"a column of {table.file} is given two jobs. Check the flags that name columns.")
    free = [column for column, cells in enumerate(table.columns) if column not in taken and any(cells)]
    # Row numbers, ids and further files are no labels.
    for pattern in INDEX_HEADER, IMAGE_HEADER, ID_HEADER:
        counters = [
            c for c in _with_header(table, free, pattern) if len(set(table.columns[c])) == len(table.columns[c])
        ]
        free = [column for column in free if column not in counters]
    if image and not table.header and list(table.columns[0]) == [str(n + 1) for n in range(len(table.columns[0]))]:
        free = [column for column in free if column != 0]
    split = _split_column(table, free) if split is None else split
    return Columns(image, labels or _label_columns(table, [c for c in free if c != split], opt), split, group)


def read_splits(table: Table, column: int) -> list[str]:
    """Each row's split. True stands for validation, unless the header says what it stands for."""
    word, cells = table.word(column), table.columns[column]
    if_true = next((split for split in ("train", "test") if word.removeprefix("is").startswith(split)), "val")
    are_switches = all(map(is_yes_or_no, set(cells)))
    meanings = {}
    for cell in dict.fromkeys(cells):
        if are_switches and (SPLIT_SWITCH_HEADER.fullmatch(word) or not SPLIT_HEADER.fullmatch(word)):
            meanings[cell] = if_true if says_yes(cell) else "val" if if_true == "train" else "train"
        elif isinstance(cell, str) and (split := split_of(cell) or {"true": "val", "false": "train"}.get(cell.lower())):
            meanings[cell] = split
        else:
            raise table.error(
                cells.index(cell),
                f"{cell!r} in the column {table.name(column)} names no split. Write train, val or test there. "
                "If it is not about splits, rename it, or name the right one with --split_column.",
            )
    return [meanings[cell] for cell in cells]
