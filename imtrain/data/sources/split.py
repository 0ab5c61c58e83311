"""A labelled set of images in compact arrays, and the ways to divide one."""

import dataclasses
import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from imtrain.data.pipeline.decode import Picture, read_file
from imtrain.data.pipeline.opening import StoredImage, open_image
from imtrain.system.errors import UserError, some_of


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


def normal_name(name: str) -> str:
    """One spelling of accents: macOS and Linux store them differently."""
    return unicodedata.normalize("NFC", name)


def sorted_classes(names: Iterable[str]) -> list[str]:
    classes = sorted(set(names))
    return sorted(classes, key=float) if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in classes) else classes


@dataclasses.dataclass(frozen=True)
class Split:
    root: str
    names: Names
    """Paths below `root`, for every stored image."""
    rows: np.ndarray
    """Which stored images belong to this split."""
    labels: np.ndarray
    classes: list[str]
    read_row: Callable[[int], StoredImage] | None = None
    """The bytes of stored image n, for images that are not files. Forked workers call it."""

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
        return self.read_row(int(self.rows[index])) if self.read_row else read_file(self.path(index))

    def open(self, index: int) -> Picture:
        return open_image(self.read(index))

    def counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.classes))

    def occupied_classes(self) -> list[str]:
        return [name for name, count in zip(self.classes, self.counts(), strict=True) if count]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.names.text.data).hexdigest()

    def subset(self, chosen: np.ndarray) -> "Split":
        return dataclasses.replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def relabel(self, classes: list[str], owner: str) -> "Split":
        """Number the labels by their names' places in `classes`, which come from `owner`."""
        exact = {name: label for label, name in enumerate(classes)}
        any_case = {name.casefold(): label for label, name in enumerate(classes)}
        if len(any_case) < len(classes):  # Letter case tells two of the classes apart.
            any_case = {}
        mapping = np.array([exact.get(name, any_case.get(name.casefold(), -1)) for name in self.classes], np.int32)
        unknown = [repr(self.classes[label]) for label in np.flatnonzero((mapping < 0) & (self.counts() > 0))]
        if unknown:
            raise UserError(f"{self.root} has classes that {owner} lacks: {some_of(unknown)}. Rename or remove them.")
        return dataclasses.replace(self, labels=mapping[self.labels], classes=classes)

    def _shuffled_by_class(self) -> np.ndarray:
        """The indices, class by class, in an order that only the relative paths decide."""
        digests = b"".join(hashlib.blake2b(os.fsencode(normal_name(n)), digest_size=8).digest() for n in self.names)
        return np.lexsort((np.frombuffer(digests, ">u8")[self.rows], self.labels))

    def held_out(self, fraction: float) -> np.ndarray:
        """A mask of that share of each class. A class of two or more gives at least one and keeps at least one."""
        counts, order = self.counts(), self._shuffled_by_class()
        quota = np.minimum(np.maximum(1, np.rint(counts * fraction)), counts - 1)
        place_in_class = np.arange(len(self)) - np.repeat(np.cumsum(counts) - counts, counts)
        mask = np.empty(len(self), bool)
        mask[order] = place_in_class < quota[self.labels[order]]
        return mask

    def fold_numbers(self, folds: int) -> np.ndarray:
        """Each image's fold. Folds differ by at most one image, in all and in each class."""
        numbers = np.empty(len(self), np.int32)
        numbers[self._shuffled_by_class()] = np.arange(len(self)) % folds
        return numbers
