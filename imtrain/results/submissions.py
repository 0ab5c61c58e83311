"""A competition's sample submission: its ids and its columns say what to write."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from imtrain.data.readers.folders import Tree
from imtrain.data.readers.lists import ImageFinder
from imtrain.data.readers.split import Split, class_key, is_number
from imtrain.data.readers.tables import read_table
from imtrain.results import predictions
from imtrain.results.predictions import Form
from imtrain.system.errors import UserError, some_of


class Sample(NamedTuple):
    file: Path
    header: list[str]
    """The first column holds the ids."""
    ids: list[str]
    images: Split
    examples: set[str]
    """What the second column holds."""

    def _spelled(self, classes: list[str]) -> list[str]:
        """A table's label 007 is the class 7."""
        width = max((len(cell) for cell in self.examples if re.fullmatch(r"0\d+", cell)), default=0)
        return [name.zfill(width) if name.isdecimal() else name for name in classes]

    def form(self, classes: list[str], threshold: float | None, wants_probabilities: bool) -> Form:
        columns, outputs = self.header[1:], {class_key(name): output for output, name in enumerate(classes)}
        if all(class_key(column) in outputs for column in columns):
            return predictions.probabilities(columns, [outputs[class_key(column)] for column in columns])
        has_fractions = any(is_number(cell) and not cell.lstrip("-").isdecimal() for cell in self.examples)
        if len(columns) == 1 and not (wants_probabilities or has_fractions):
            return predictions.labels(self._spelled(classes), threshold, columns[0])
        if len(columns) == 1 and len(classes) == 2 and threshold is None:
            named = [output for name, output in outputs.items() if name in re.split(r"[\W_]", columns[0].casefold())]
            output = named[0] if len(named) == 1 else 1
            print(f"{columns[0]} is the probability of {classes[output]}.", file=sys.stderr)
            return predictions.probabilities(columns, [output])
        raise UserError(
            f"the columns of {self.file} ({some_of(columns)}) are neither one label nor the model's classes "
            f"({some_of(classes)}). Rename them, or use --ids and --per_class in place of --like."
        )


def read_sample(file: Path, folder: Path) -> Sample:
    finder = ImageFinder(Tree(folder), folder)
    table = read_table(file, lambda cell: bool(finder.find(cell, ".")), names_columns=True, has_tags=False)
    if table is None or len(table.header) < 2:
        raise UserError(f"{file} must have a header, and start each row with an image of {folder}. Check both paths.")
    ids, names = list(map(str, table.columns[0])), []
    for row, cell in enumerate(ids):
        if len(found := finder.find(cell, ".", "test")) != 1:
            problem = f"may be {' or '.join(found[:3])}" if found else f"is no image in {folder}"
            raise table.error(row, f"{cell} {problem}. Give the folder of the test images.")
        names.append(os.path.join(folder, found[0]))
    return Sample(file, table.header, ids, Split.of("", names, [""] * len(names)), set(map(str, table.columns[1])))
