"""`Split`, the labelled set of images that every reader returns, and the rules for naming splits and classes."""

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

from imtrain.data.decode import LazyImage, StoredImage, UnreadableImageError, open_image
from imtrain.data.formats import PixelRange
from imtrain.system.errors import UserError, join_first_few
from imtrain.system.files import Retrier

SPLITS = ("train", "val", "test")
SPLIT_LONG_NAMES = {"train": "training", "val": "validation", "test": "test"}
SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]\d\d)?")
NO_CLASS = -1  # Pads the rows of multi-label targets.
NO_STAMP, MISSING = 0, -1  # In place of a file stamp: the file must be read again, or it does not exist.


def is_split_name(name: str) -> bool:
    """Whether the whole name is a word for a split, such as `valid`."""
    return name.lower() in SPLIT_ALIASES


@functools.lru_cache(4096)
def split_of(name: str) -> str | None:
    """The split that a name mentions, as in `seg_train`, `test1`, `PublicTest`, `valset` or `train-00003.tar`."""
    splits = {SPLIT_ALIASES.get(word.lower().removesuffix("set")) for word in WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def normal_name(name: str) -> str:
    """Normalise accents, which macOS and Linux encode differently."""
    return unicodedata.normalize("NFC", name)


def is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text))


def normal_number(text: str) -> str:
    """Normalise a whole number, so that 03, 3.0, 3,00 and 3.0e+00 all become 3. Other text is returned unchanged."""
    if is_number(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return str(int(number))
    return text


def class_key(name: str) -> str:
    """A key that is equal for all spellings of a class name."""
    return normal_number(normal_name(name)).casefold()


def sorted_classes(names: Iterable[str]) -> list[str]:
    """The distinct names, sorted by value if all are numbers and as text otherwise."""
    classes = sorted(set(names))
    return sorted(classes, key=float) if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in classes) else classes


def rarest_labels(label_rows: np.ndarray, num_classes: int) -> np.ndarray:
    """The least frequent label in each row, or `num_classes` for a row without labels."""
    labels = np.where(label_rows == NO_CLASS, num_classes, label_rows)
    counts = np.bincount(labels.reshape(-1), minlength=num_classes + 1)
    counts[num_classes] = labels.size + 1
    rank = np.argsort(np.argsort(counts, kind="stable"))
    return np.take_along_axis(labels, rank[labels].argmin(1)[:, None], 1)[:, 0]


def content_digest(content: bytes | memoryview) -> int:
    """A 64-bit hash of the content."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def file_stamp(path: Path | str, status: os.stat_result) -> int:
    """A positive number that changes whenever the file or folder does, and is the same on every node."""
    # The change time is included because tar and rsync restore old modification times.
    return hash((zlib.crc32(os.fsencode(path)), status.st_size, status.st_mtime_ns, status.st_ctime_ns)) % 2**62 + 1


def _read_regular_file(path: str) -> tuple[bytes, os.stat_result]:
    # Without O_NONBLOCK, opening a FIFO would block forever.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImageError("not a regular file")
        return file.readall(), status


@dataclasses.dataclass(frozen=True)
class FileReader:
    """Reads image files, retrying after temporary errors. The arrays come from the index, with a row per file."""

    stamps: np.ndarray | None = None
    digests: np.ndarray | None = None
    stale_marker: Path | None = None
    """Created when a file has changed, so that the next start checks every file."""
    retrier: Retrier = dataclasses.field(default_factory=Retrier)

    def read(self, path: str, row: int = 0) -> bytes:
        if self.stamps is not None and self.stamps[row] == MISSING:  # It was missing at the start, so do not retry.
            raise UnreadableImageError(os.strerror(errno.ENOENT))
        try:
            data, status = self.retrier.retry(lambda: _read_regular_file(path), path)
        except OSError as error:
            raise UnreadableImageError(error.strerror) from error
        if data and self.stale_marker and self.stamps is not None and self.digests is not None:
            # Content that is not in the index would be missing from the checkpoint's record of training images.
            if file_stamp(path, status) != self.stamps[row] and content_digest(data) != self.digests[row]:
                self.stale_marker.touch()
                raise UnreadableImageError("it has changed since it was indexed, and will be used by the next run")
        return data


class Names:
    """File names stored in two arrays. A forked worker would gradually copy a list of str just by reading it."""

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


class Contents(NamedTuple):
    """What reading each stored image has shown, with a row per image."""

    digests: np.ndarray
    """Content hashes, which are equal for identical files."""
    extents: np.ndarray
    """The range of pixel values of images deeper than 8 bits, and NaN for other images."""


@dataclasses.dataclass(frozen=True)
class Split:
    """A labelled set of images.

    A reader returns a split that has all of its stored images, and `subset` selects some of them without copying.
    A `row` counts the stored images, and an `index` counts the selected ones.
    """

    root: str
    names: Names
    """The path of every stored image, relative to `root`."""
    rows: np.ndarray
    """The row of each selected image."""
    labels: np.ndarray
    """A class index per image. Multi-label data has a row per image, in descending order and padded with NO_CLASS."""
    classes: list[str]
    read_row: Callable[[int], StoredImage] | None = None
    """Returns a stored image, if the images are not files. It is called in forked workers."""
    files: FileReader = dataclasses.field(default_factory=FileReader)
    stored_groups: np.ndarray | None = None
    """A hash of each stored image's --group_column, or 0 if it is in no group."""
    contents: Contents | None = None
    pixel_range: PixelRange | None = None
    kind: str = ""
    """How the split was read. Together with `root`, this is its key in the index."""
    version: str | None = None
    """Changes whenever the list of images does. If it is None, the index checks every image again."""
    declares_classes: bool = False
    """Whether classes without images are kept. A column of zeros declares a class, and an empty folder does not."""
    notes: tuple[str, ...] = ()
    """Lines for the start-up summary."""

    @classmethod
    def of(
        cls, root: Path | str, names: list[str], targets: list[str], read: Callable[[int], StoredImage] | None = None
    ) -> "Split":
        """Build a split from a name and a class name for each image. `read(n)` returns the bytes of image n."""
        classes = sorted_classes(targets)
        label_of = {name: label for label, name in enumerate(classes)}
        return cls.whole(root, Names.of(names), np.array([label_of[name] for name in targets], np.int32), classes, read)

    @classmethod
    def whole(
        cls,
        root: Path | str,
        names: Names,
        labels: np.ndarray,
        classes: list[str],
        read: Callable[[int], StoredImage] | None = None,
    ) -> "Split":
        """Build a split in which all stored images are selected."""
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

    def open(self, index: int, is_verified: bool = False) -> LazyImage:
        return open_image(self.read(index), self.pixel_range, is_verified)

    @property
    def digests(self) -> np.ndarray:
        assert self.contents is not None
        return self.contents.digests[self.rows]

    @property
    def groups(self) -> np.ndarray:
        return np.zeros(len(self), np.int64) if self.stored_groups is None else self.stored_groups[self.rows]

    def has_only_8_bits(self) -> bool:
        """Whether all images are known to have 8 bits per channel."""
        return self.contents is not None and bool(np.isnan(self.contents.extents[self.rows]).all())

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def label_rows(self) -> np.ndarray:
        """The labels with a row per image, for code that treats single-label and multi-label data alike."""
        return self.labels if self.multi_label else self.labels[:, None]

    def label_texts(self) -> list[str]:
        """Each image's class name. Multiple names are joined with |."""
        if not self.multi_label:  # Much faster than finding distinct rows.
            return np.array(self.classes, object)[self.labels].tolist()
        rows, row_of = np.unique(self.labels, axis=0, return_inverse=True)
        texts = ["|".join(self.classes[label] for label in row[::-1] if label != NO_CLASS) for row in rows.tolist()]
        return np.array(texts, object)[row_of.reshape(-1)].tolist()

    def rarest_labels(self) -> np.ndarray:
        """Each image's least frequent label, or len(classes) if it has no label."""
        return rarest_labels(self.label_rows, len(self.classes))

    def counts(self) -> np.ndarray:
        """The number of images in each class."""
        return np.bincount(self.labels[self.labels != NO_CLASS], minlength=len(self.classes))

    def names_fingerprint(self) -> str:
        """A hash of the names of all stored images."""
        return hashlib.sha256(self.names.text.data).hexdigest()

    def fingerprint(self) -> str:
        """A hash of the images and their labels. If the contents are known, it ignores names and order."""
        if self.contents is None:
            identities, prefix = self.rows.astype(np.int64), self.names_fingerprint()
        else:
            identities, prefix = self.digests, ""
        order = np.lexsort((*self.label_rows.T, identities))
        labels = self.label_rows[order].astype(np.int64)
        return hashlib.sha256(prefix.encode() + identities[order].tobytes() + labels.tobytes()).hexdigest()

    def subset(self, chosen: np.ndarray) -> "Split":
        """Select images by a mask or by their indices."""
        return dataclasses.replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def divide(self, split_ids: np.ndarray) -> dict[str, "Split"]:
        """Divide a newly read split into independent ones. `split_ids` has each image's position in SPLITS."""

        def extract(mask: np.ndarray, name: str) -> "Split":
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

        present = np.unique(split_ids).tolist()
        return {SPLITS[n]: extract(split_ids == n, SPLITS[n]) if len(present) > 1 else self for n in present}

    def _label_mapping(self, classes: list[str]) -> np.ndarray:
        """The position in `classes` of each of this split's classes, or -1."""
        exact = {name: label for label, name in enumerate(classes)}
        loose = {class_key(name): label for label, name in enumerate(classes)}
        if len(loose) < len(classes):  # Two of the classes differ only in spelling.
            loose = {}
        return np.array([exact.get(name, loose.get(class_key(name), -1)) for name in self.classes], np.int32)

    def has_class_in(self, classes: list[str]) -> np.ndarray:
        """A mask of the images whose labels are all in `classes`."""
        return np.append(self._label_mapping(classes) >= 0, True)[self.label_rows].all(1)

    def relabel(self, classes: list[str], origin: str) -> "Split":
        """Renumber the labels to follow `classes`. `origin` says where that list came from, for the error message."""
        mapping = self._label_mapping(classes)
        unknown = [repr(self.classes[label]) for label in np.flatnonzero((mapping < 0) & (self.counts() > 0))]
        if unknown:
            raise UserError(
                f"{self.root} has classes that {origin} lacks: {join_first_few(unknown)}. Rename or remove them."
            )
        rows = np.concatenate([mapping, [NO_CLASS]]).astype(np.int32)[self.label_rows]
        return dataclasses.replace(self, labels=-np.sort(-rows, 1).reshape(self.labels.shape), classes=classes)


Reader = Callable[[], Split]


@dataclasses.dataclass
class Source:
    """A data set, as a function that reads each split. Reading is lazy because evaluation needs no training split."""

    train: Reader | None
    val: Reader | None
    test: Reader | None = None
    train_classes: list[str] | None = None
    """The training classes, if folder names give them without reading the split."""
    has_16_bit_scale: bool = False
    """Whether some images were stored as 8 bits after scaling 65535 to white."""
    describe_unused: Callable[[list[Split]], list[str]] = lambda splits: []
    """Given the splits that were read, returns summary lines about all other images."""

    def read_all(self) -> dict[str, Split]:
        readers = {"train": self.train, "val": self.val, "test": self.test}
        return {name: read() for name, read in readers.items() if read}

    def notes(self, splits: list[Split]) -> list[str]:
        """Lines for the start-up summary. Pass the splits as they were read, and not subsets of them."""
        return [*dict.fromkeys(note for split in splits for note in split.notes), *self.describe_unused(splits)]
