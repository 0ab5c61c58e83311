"""Tell several tags in a cell from a name of several words."""

import re
from collections.abc import Collection

from imtrain.data.sources.split import is_number, plain_number
from imtrain.data.sources.tables import Cell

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
