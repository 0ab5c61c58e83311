"""Which of a table's columns holds the images, the labels, the splits and the groups. The header or a flag decides."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.labels import is_yes_or_no, says_yes
from imtrain.data.sources.split_names import is_split_name, split_of
from imtrain.data.sources.tables import (
    ID_HEADER,
    IMAGE_HEADER,
    NamesImage,
    Table,
    has_repeats,
    header_word,
    mostly_images,
)
from imtrain.data.sources.trees import is_image_name
from imtrain.system.errors import UserError, some_of

LABEL_HEADER = re.compile(r"labels?")
OTHER_LABEL_HEADER = re.compile(r"(class|category|label)(name|id)?|cls|classes|targets?|tags?|predictionstring")
INDEX_HEADER = re.compile(r"|index|unnamed\d+|indexlevel\d+")
SPLIT_HEADER = re.compile(r"(data)?split|partition|subset")
SPLIT_SWITCH_HEADER = re.compile(r"is(train|val|test).*|train(ing)?|val(id|idation)?|test(ing)?")


class NoLabels(UserError):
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


def image_column(table: Table, flags: SourceFlags, names_image: NamesImage) -> int | None:
    """A number may name a file by chance, so the header and a written extension go before it."""
    if flags.image_column:
        return _named(table, flags.image_column, "--image_column")
    labels = [_named(table, name, "--label_column") for name in flags.label_column or []]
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


def _label_columns(table: Table, free: list[int], flags: SourceFlags) -> list[int]:
    if len(free) <= 1:
        return free
    named = _with_header(table, free, LABEL_HEADER) or _with_header(table, free, OTHER_LABEL_HEADER)
    are_switches = table.header and all(all(map(is_yes_or_no, set(table.columns[column]))) for column in free)
    if named and _say_the_same(table, named) and not (are_switches and flags.multi_label):
        return named[:1]
    if are_switches:
        return free
    raise UserError(
        f"{table.file}: {_listed(table, named or free)} may each be the label. Say which with --label_column, "
        "or give it several columns of 0 and 1."
    )


def choose_columns(table: Table, flags: SourceFlags, image: int | None) -> Columns:
    labels = [_named(table, name, "--label_column") for name in flags.label_column or []]
    split = _named(table, flags.split_column, "--split_column") if flags.split_column else None
    group = _named(table, flags.group_column, "--group_column") if flags.group_column else None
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
    return Columns(image, labels or _label_columns(table, [c for c in free if c != split], flags), split, group)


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
