"""The columns of a file of predictions. Each form is a header, and a function from a model's rows to cells."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Cells = list[list[object]]
DIGITS = 6


class Form(NamedTuple):
    header: list[str]
    cells: Callable[[Tensor], Cells]


def _rounded(rows: Tensor) -> Cells:
    return rows.double().round(decimals=DIGITS).tolist()


def top_classes(classes: list[str], count: int) -> Form:
    def cells(rows: Tensor) -> Cells:
        probabilities, labels = (part[:, :count] for part in rows.sort(descending=True, stable=True))
        return [
            [cell for label, probability in zip(*pair, strict=True) for cell in (classes[label], probability)]
            for pair in zip(labels.tolist(), _rounded(probabilities), strict=True)
        ]

    places = ["", *(f"_{place}" for place in range(2, min(count, len(classes)) + 1))]
    return Form([f"{name}{place}" for place in places for name in ("label", "probability")], cells)


def labels(classes: list[str], threshold: float | None, header: str) -> Form:
    """The likeliest class or, with a threshold, all that are above it. Spaces part them, unless a name has one."""
    mark = "|" if any(" " in name for name in classes) else " "

    def cells(rows: Tensor) -> Cells:
        if threshold is None:
            return [[classes[label]] for label in rows.argmax(1).tolist()]
        return [[mark.join(itertools.compress(classes, row))] for row in (rows > threshold).tolist()]

    return Form([header], cells)


def probabilities(header: list[str], outputs: Sequence[int]) -> Form:
    return Form(header, lambda rows: _rounded(rows[:, list(outputs)]))


def embeddings(width: int) -> Form:
    return Form(
        [f"feature_{number}" for number in range(width)],
        lambda rows: [[float(f"{x:.7g}") for x in row] for row in rows.tolist()],
    )
