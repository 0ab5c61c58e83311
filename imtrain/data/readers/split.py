"""`Split`, the labelled set of images that every reader returns, and the names that splits go by."""

import dataclasses
import errno
import functools
import hashlib
import os
import re
import stat
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.config.options import COLUMN_FLAGS, Options
from imtrain.data.decode import Picture, StoredImage, UnreadableImageError, open_image
from imtrain.data.formats import PixelRange
from imtrain.system.errors import UserError, some_of
from imtrain.system.files import Retrier

# Which split the name of a folder or a file, or a table's cell, stands for.


SPLITS = ("train", "val", "test")
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}
SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def is_split_name(name: str) -> bool:
    """Whether it is such a word and nothing else."""
    return name.lower() in SPLIT_OF_WORD


@functools.lru_cache(4096)
def split_of(name: str) -> str | None:
    """By the words in it, as in `seg_train`, `test1`, `PublicTest`, `valset` and `train-00003.tar`."""
    splits = {SPLIT_OF_WORD.get(word.lower().removesuffix("set")) for word in WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


# Read an image's file, and notice when it is no longer the file that was indexed.


NO_STAMP, MISSING = 0, -1


def digest_of(content: bytes | memoryview) -> int:
    """64 bits that stand for the content."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def stamp_of(path: str, status: os.stat_result) -> int:
    """A number that changes whenever the file does. It is never NO_STAMP or MISSING."""
    # With the change time, as tar and rsync put an old modification time back.
    return hash((zlib.crc32(os.fsencode(path)), status.st_size, status.st_mtime_ns, status.st_ctime_ns)) % 2**62 + 1


def _read(path: str) -> tuple[bytes, os.stat_result]:
    # Without O_NONBLOCK, opening a FIFO would wait for ever.
    with open(path, "rb", buffering=0, opener=lambda name, opt: os.open(name, opt | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImageError("not a regular file")
        return file.readall(), status


@dataclasses.dataclass(frozen=True)
class IndexedFiles:
    """One entry for each stored image."""

    stamps: np.ndarray
    digests: np.ndarray
    stale_mark: Path
    """Where this file exists, the next start looks at every image's stamp."""


@dataclasses.dataclass(frozen=True)
class FileReader:
    known_missing: np.ndarray | None = None
    """A mask of the stored images that were not there at the start, and are not waited for."""
    indexed: IndexedFiles | None = None
    patience: Retrier = dataclasses.field(default_factory=Retrier)

    def read(self, path: str, row: int = 0) -> bytes:
        """A run uses no content that it has not indexed, since it could not tell whether its weights had seen it."""
        indexed = self.indexed
        if self.known_missing is not None and self.known_missing[row]:
            raise UnreadableImageError(os.strerror(errno.ENOENT))
        try:
            data, status = self.patience.retry(lambda: _read(path), path)
        except OSError as error:
            raise UnreadableImageError(error.strerror) from error
        if (
            indexed
            and data
            and stamp_of(path, status) != indexed.stamps[row]
            and digest_of(data) != indexed.digests[row]
        ):
            indexed.stale_mark.touch()
            raise UnreadableImageError("it has changed since it was indexed, and will be used from the next start on")
        return data


# A labelled set of images in compact arrays, with a way to read each image.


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

    def open(self, index: int, is_verified: bool = False) -> Picture:
        return open_image(self.read(index), self.pixel_range, is_verified)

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


# What every kind of data comes down to: a way to read each of its splits.


Reader = Callable[[], Split]


@dataclasses.dataclass
class Source:
    """Each split is read only when it is called, since evaluation needs no training split."""

    train: Reader | None
    val: Reader | None
    test: Reader | None = None
    """A labelled split beside the validation split."""
    train_classes: list[str] | None = None
    """Where they are known without reading that split: the names of its folders."""
    has_16_bit_scale: bool = False
    """Whether some images were reduced to 8 bits beforehand, with 65535 as white."""
    account: Callable[[list[Split]], list[str]] = lambda splits: []
    """From the splits that were read, to the summary's lines on all other images."""

    def read_all(self) -> dict[str, Split]:
        readers = {"train": self.train, "val": self.val, "test": self.test}
        return {name: read() for name, read in readers.items() if read}

    def notes(self, splits: list[Split]) -> list[str]:
        """For the summary. `splits` are whole, as they were read."""
        return [*dict.fromkeys(note for split in splits for note in split.notes), *self.account(splits)]


def split_folder(opt: Options, split: str) -> str | None:
    return getattr(opt, f"{split}_dir")


def split_list(opt: Options, split: str) -> str | None:
    return getattr(opt, f"{split}_list")


def names_split(opt: Options, split: str) -> bool:
    """Whether a flag says where this split is."""
    return bool(split_folder(opt, split) or split_list(opt, split))


def keeps_cells_whole(opt: Options) -> bool:
    """Whether the user has said, with --no_multi_label, that each cell names one class."""
    return "multi_label" in opt.given and not opt.multi_label


def table_settings(opt: Options) -> str:
    """Everything that decides how a table is read, as part of its key in the index."""
    columns = [getattr(opt, name) for name in COLUMN_FLAGS]
    return repr([*columns, opt.multi_label, keeps_cells_whole(opt), bool(opt.classes)])
