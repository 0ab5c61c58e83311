"""A labelled set of images in compact arrays, with a way to read each image."""

import dataclasses
import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.data.pipeline.decode import Picture
from imtrain.data.pipeline.deep import PixelRange
from imtrain.data.pipeline.opening import StoredImage, open_image
from imtrain.data.sources.files import FileReader
from imtrain.system.errors import UserError, some_of

NO_CLASS = -1
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]\d\d)?")


class Names:
    """Many file names in two arrays. Reading a list of str in a forked worker would copy it, page by page."""

    def __init__(self, text: np.ndarray, ends: np.ndarray) -> None:
        self.text, self.ends = text, ends

    @classmethod
    def of(cls, names: list[str]) -> "Names":
        text = np.frombuffer(os.fsencode("\0".join([*names, ""])), np.uint8)
        return cls(text, np.flatnonzero(text == 0))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> str:
        start = self.ends[row - 1] + 1 if row else 0
        return os.fsdecode(self.text[start : self.ends[row]].tobytes())

    def __iter__(self) -> Iterator[str]:
        return iter(os.fsdecode(self.text.tobytes()).split("\0")[:-1])

    def subset(self, mask: np.ndarray) -> "Names":
        text = self.text[mask.repeat(np.diff(self.ends, prepend=-1))]
        return Names(text, np.flatnonzero(text == 0))


def normal_name(name: str) -> str:
    """One spelling of accents: macOS and Linux store them differently."""
    return unicodedata.normalize("NFC", name)


def is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text))


def plain_number(text: str) -> str:
    """Folders, spreadsheets and NumPy write 3 as 03, 3.0, 3,00 or 3.0e+00. Any other text stays as it is."""
    if is_number(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return str(int(number))
    return text


def class_key(name: str) -> str:
    """Equal for the spellings of one class."""
    return plain_number(normal_name(name)).casefold()


def renumbered(labels: np.ndarray, new_numbers: np.ndarray) -> np.ndarray:
    labels = np.concatenate([new_numbers, [NO_CLASS]]).astype(np.int32)[labels]
    return labels if labels.ndim == 1 else -np.sort(-labels, 1)


def sorted_classes(names: Iterable[str]) -> list[str]:
    classes = sorted(set(names))
    return sorted(classes, key=float) if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in classes) else classes


def rarest_labels(rows: np.ndarray, classes: int) -> np.ndarray:
    labels = np.where(rows == NO_CLASS, classes, rows)
    counts = np.bincount(labels.reshape(-1), minlength=classes + 1)
    counts[classes] = labels.size + 1
    rank = np.argsort(np.argsort(counts, kind="stable"))
    return np.take_along_axis(labels, rank[labels].argmin(1)[:, None], 1)[:, 0]


class Contents(NamedTuple):
    """One row for each stored image."""

    digests: np.ndarray
    """Equal for identical files."""
    extents: np.ndarray
    """Of the values of images deeper than 8 bits."""


@dataclasses.dataclass(frozen=True)
class Split:
    root: str
    names: Names
    """Paths below `root`, for every stored image."""
    rows: np.ndarray
    """Which stored images belong to this split."""
    labels: np.ndarray
    """A class for each image or, with --multi_label, a row of classes: the highest first, filled up with NO_CLASS."""
    classes: list[str]
    read_row: Callable[[int], StoredImage] | None = None
    """The bytes of stored image n, for images that are not files. Forked workers call it."""
    files: FileReader = dataclasses.field(default_factory=FileReader)
    stored_groups: np.ndarray | None = None
    """A number for each stored image's --group_column, or 0 for none."""
    contents: Contents | None = None
    pixel_range: PixelRange | None = None
    kind: str = ""
    """With `root`, this names the split in the index."""
    version: str | None = None
    """Changes whenever the list of images does. Without one, the index looks at every image again."""
    declares_classes: bool = False
    """Whether a class stays that has no image here. An empty folder does not, and a column of zeros does."""
    notes: tuple[str, ...] = ()
    """For the summary: how it was read."""

    @classmethod
    def of(
        cls, root: Path | str, names: list[str], targets: list[str], read: Callable[[int], StoredImage] | None = None
    ) -> "Split":
        """From a name and a class name for each image."""
        classes = sorted_classes(targets)
        number = {name: label for label, name in enumerate(classes)}
        return cls.whole(root, Names.of(names), np.array([number[name] for name in targets], np.int32), classes, read)

    @classmethod
    def whole(
        cls,
        root: Path | str,
        names: Names,
        labels: np.ndarray,
        classes: list[str],
        read: Callable[[int], StoredImage] | None = None,
    ) -> "Split":
        return cls(str(root), names, np.arange(len(names), dtype=np.int32), labels, classes, read)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return self.names[self.rows[index]]

    def path(self, index: int) -> str:
        return os.path.join(self.root, self.name(index))

    def read(self, index: int) -> StoredImage:
        row = int(self.rows[index])
        return self.read_row(row) if self.read_row else self.files.read(self.path(index), row)

    def open(self, index: int, is_sound: bool = False) -> Picture:
        return open_image(self.read(index), self.pixel_range, is_sound)

    @property
    def digests(self) -> np.ndarray:
        assert self.contents is not None
        return self.contents.digests[self.rows]

    @property
    def groups(self) -> np.ndarray:
        return np.zeros(len(self), np.int64) if self.stored_groups is None else self.stored_groups[self.rows]

    def has_only_8_bits(self) -> bool:
        """False where that is not known."""
        return self.contents is not None and bool(np.isnan(self.contents.extents[self.rows]).all())

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    def label_texts(self) -> list[str]:
        """Each image's class, or its classes parted by bars."""
        if not self.multi_label:
            return np.array(self.classes, object)[self.labels].tolist()
        rows, row_of = np.unique(self.labels, axis=0, return_inverse=True)
        texts = ["|".join(self.classes[label] for label in row[::-1] if label != NO_CLASS) for row in rows.tolist()]
        return np.array(texts, object)[row_of.reshape(-1)].tolist()

    def rarest_labels(self) -> np.ndarray:
        """One class for each image. Images without any have the number after the last class."""
        return rarest_labels(self.labels, len(self.classes)) if self.multi_label else self.labels

    def counts(self) -> np.ndarray:
        return np.bincount(self.labels[self.labels != NO_CLASS], minlength=len(self.classes))

    def occupied_classes(self) -> list[str]:
        return [name for name, count in zip(self.classes, self.counts(), strict=True) if count]

    def names_fingerprint(self) -> str:
        """Of all stored images."""
        return hashlib.sha256(self.names.text.data).hexdigest()

    def fingerprint(self) -> str:
        """Of the images and their labels, in any order and under any names. Without contents, names must do."""
        if self.contents is None:
            identities, prefix = self.rows.astype(np.int64), self.names_fingerprint()
        else:
            identities, prefix = self.digests, ""
        rows = self.labels if self.multi_label else self.labels[:, None]
        labels = rows[order := np.lexsort((*rows.T, identities))].astype(np.int64)
        return hashlib.sha256(prefix.encode() + identities[order].tobytes() + labels.tobytes()).hexdigest()

    def subset(self, chosen: np.ndarray) -> "Split":
        return dataclasses.replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def part(self, mask: np.ndarray, name: str) -> "Split":
        """Of a whole split, as a whole one of its own."""
        rows, read = np.flatnonzero(mask), self.read_row
        return dataclasses.replace(
            self,
            names=self.names.subset(mask),
            rows=np.arange(len(rows), dtype=np.int32),
            labels=self.labels[mask],
            read_row=read and (lambda row: read(int(rows[row]))),
            stored_groups=None if self.stored_groups is None else self.stored_groups[mask],
            kind=f"{self.kind} {name}",
        )

    def _places_in(self, classes: list[str]) -> np.ndarray:
        """For each of the split's own classes, or -1."""
        exact = {name: label for label, name in enumerate(classes)}
        loose = {class_key(name): label for label, name in enumerate(classes)}
        if len(loose) < len(classes):  # The spelling tells two of the classes apart.
            loose = {}
        return np.array([exact.get(name, loose.get(class_key(name), -1)) for name in self.classes], np.int32)

    def has_class_in(self, classes: list[str]) -> np.ndarray:
        """A mask of the images."""
        is_known = np.append(self._places_in(classes) >= 0, True)[self.labels]
        return is_known.all(1) if self.multi_label else is_known

    def relabel(self, classes: list[str], owner: str) -> "Split":
        """Number the labels by their names' places in `classes`, which come from `owner`."""
        mapping = self._places_in(classes)
        unknown = [repr(self.classes[label]) for label in np.flatnonzero((mapping < 0) & (self.counts() > 0))]
        if unknown:
            raise UserError(f"{self.root} has classes that {owner} lacks: {some_of(unknown)}. Rename or remove them.")
        return dataclasses.replace(self, labels=renumbered(self.labels, mapping), classes=classes)
