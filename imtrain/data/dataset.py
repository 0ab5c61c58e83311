"""The dataset that loader workers read from, and the record of its unreadable files."""

import contextlib
import dataclasses
import logging
import mmap
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from imtrain.data.cache import FIXED_VIEW, Footprint, ImageCache, ScaledPicture
from imtrain.data.decode import Picture, StoredImage, UnreadableImageError
from imtrain.data.formats import with_padding, without_padding
from imtrain.data.sampler import seeded_rngs
from imtrain.data.transforms import Augmentation, Preprocessing
from imtrain.distributed.comm import ProcessGroup
from imtrain.system.errors import DataError, UserError
from imtrain.system.files import write_text
from imtrain.system.sizes import Size

log = logging.getLogger("imtrain")


# All that the pipeline asks of a data source.


SAMPLED_IMAGES = 32


class LabelledImages(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def __len__(self) -> int: ...

    def path(self, index: int) -> str:
        """What to call the image in a message."""

    def read(self, index: int) -> StoredImage: ...

    def open(self, index: int, is_verified: bool = False) -> Picture:
        """An image that `is_sound` has been decoded before, and is not checked for damage again."""


def sampled_indices(split: LabelledImages) -> list[int]:
    return np.linspace(0, len(split) - 1, SAMPLED_IMAGES).astype(int).tolist()


def sampled_sizes(split: LabelledImages) -> list[Size]:
    sizes = []
    for index in sampled_indices(split):
        with contextlib.suppress(UnreadableImageError):
            picture = split.open(index)
            sizes.append(Size(picture.height, picture.width))
    return sizes


# Make the views of images for their positions in an epoch. This is all that a loader worker does.


LEFT_OUT = -1
MAX_REPLACEMENTS = 100
PIXELS_AT_ONCE = 2**17  # These stay in the processor's cache from one step to the next.


class Made(NamedTuple):
    used: np.ndarray
    """For each row, the index of the image that it shows, or LEFT_OUT."""
    boxes: np.ndarray
    """For the device to erase."""
    failures: dict[int, str]
    """Why each unreadable file was unreadable, by its index."""


@dataclasses.dataclass
class ImageDataset:
    split: LabelledImages
    preprocessing: Preprocessing
    max_size: Size
    """The largest that will be asked for."""
    augmentation: Augmentation | None = None
    seed: int | None = None
    """Training has one, and puts another image in the place of an unreadable one. Evaluation leaves it out."""
    cache: ImageCache | None = None
    first_in_cache: int = 0
    """The number that the cache has for this split's first image."""

    def __post_init__(self) -> None:
        # Which images have passed the check for damage, which takes a full decode. Forked workers share it.
        self.is_verified = np.frombuffer(mmap.mmap(-1, len(self.split)), bool)
        self.crop = self.preprocessing.crop if self.augmentation else None

    def share_checks(self, comm: ProcessGroup) -> None:
        """Spare each rank the checks that the others have made."""
        if comm.size > 1:
            for theirs in comm.gather(np.packbits(self.is_verified)):
                self.is_verified |= np.unpackbits(theirs, count=len(self.is_verified)).view(bool)

    def footprint(self, sizes: int = 1) -> Footprint:
        """From a sample of the images, for a run that asks for that many `sizes` in turn."""
        sample, files, decoded = sampled_indices(self.split), 0, 0
        for index in sample:
            with contextlib.suppress(UnreadableImageError):
                stored = self.split.read(index)
                files += len(stored) if isinstance(stored, bytes) else 0
                is_cropped = self.crop == "resized"
                decoded += self._scaled(index).kept_bytes() if is_cropped else sizes * 3 * self.max_size.pixels
        return Footprint(files * len(self.split) / len(sample), decoded * len(self.split) / len(sample))

    def make(self, indices: np.ndarray, epoch: int, positions: np.ndarray, out: np.ndarray) -> Made:
        """Fill a row of `out` for each index."""
        with self.cache.in_use() if self.cache else contextlib.nullcontext(False) as has_cache:
            if not has_cache:
                self.cache = None
            return self._make(indices, epoch, positions, out)

    def _make(self, indices: np.ndarray, epoch: int, positions: np.ndarray, out: np.ndarray) -> Made:
        made = Made(indices.copy(), np.zeros((len(out), 4), np.int64), {})
        rngs = [] if self.seed is None else seeded_rngs((self.seed, epoch), positions.tolist())
        at_once = max(1, PIXELS_AT_ONCE // Size(*out.shape[1:3]).pixels)
        for start in range(0, len(out), at_once):
            rows = slice(start, start + at_once)
            self._draw_all(made.used[rows], rngs[rows], out[rows], made.failures)
            if self.augmentation:
                self.augmentation.finish(out[rows], rngs[rows], made.boxes[rows])
        return made

    def _draw_all(self, used: np.ndarray, rngs: list[random.Random], out: np.ndarray, failures: dict[int, str]) -> None:
        is_done = np.zeros(len(out), bool)
        if self.cache and self.crop in (None, "pad"):
            is_done = self.cache.copy_fixed_views(self.first_in_cache + used, out)
        for row in np.flatnonzero(~is_done).tolist():
            used[row] = self._draw_any(used.item(row), rngs[row] if rngs else None, out[row], failures)

    def _draw_any(self, index: int, rng: random.Random | None, out: np.ndarray, failures: dict[int, str]) -> int:
        """Returns the index of the image that was used."""
        for _ in range(MAX_REPLACEMENTS):
            try:
                out[:] = self._drawn(index, rng, Size(*out.shape[:2]))
                self.is_verified[index] = True
                return index
            except UnreadableImageError as error:
                failures[index] = str(error)
            if rng is None:
                return LEFT_OUT
            index = rng.randrange(len(self.split))
        index, reason = next(iter(failures.items()))
        path = self.split.path(index)
        raise UserError(f"hardly any training image can be read, for example {path}: {reason}. Check --data_dir.")

    def _drawn(self, index: int, rng: random.Random | None, size: Size) -> np.ndarray:
        if self.augmentation and rng and self.crop == "resized":
            return self.augmentation.random_crop(self._scaled(index), size, rng)
        if self.augmentation and rng and self.crop == "fit":
            return self.augmentation.placed_anywhere(self._fixed_view(index, size), size, rng)
        return self._fixed_view(index, size)

    def _open(self, index: int) -> Picture:
        return self.split.open(index, self.is_verified[index])

    def _scaled(self, index: int) -> ScaledPicture:
        def usual_shrinks(picture: Picture) -> list[int]:
            return self.augmentation.usual_shrinks(picture, self.max_size) if self.augmentation else [1]

        return ScaledPicture(lambda: self._open(index), usual_shrinks, self.cache, self.first_in_cache + index)

    def _fixed_view(self, index: int, size: Size) -> np.ndarray:
        """It is the same in every epoch, so the cache keeps the view itself."""
        view_of = self.preprocessing.fitted if self.crop == "fit" else self.preprocessing.evaluation_view
        cache, image = self.cache, self.first_in_cache + index
        if cache and cache.size_of(image) == list(size) and (kept := cache.get(image, FIXED_VIEW)) is not None:
            return with_padding(kept)
        view = view_of(self._open(index), size)
        if cache and cache.has_room(image, view.size // 4):
            cache.put(image, FIXED_VIEW, without_padding(view), size)
        return view


# Keep count, over all ranks, of the files that cannot be read.


class ImageId(NamedTuple):
    split: str
    number: int


class Failure(NamedTuple):
    reason: str
    counts: bool = True
    """One from before a resume may have been mended, so it counts only when it fails again."""


def too_many(unreadable: int, total: int) -> bool:
    return unreadable > 5 and unreadable > total / 100


class UnreadableFiles:
    """Names each file once, lists them all in `list_file`, and stops the run when a split has too many."""

    def __init__(self, splits: Mapping[str, LabelledImages], comm: ProcessGroup, list_file: Path | None = None) -> None:
        self.splits, self.comm, self.list_file = splits, comm, list_file
        self.known: dict[ImageId, Failure] = {}
        """All ranks have the same."""
        self.is_known = {name: np.zeros(len(split), bool) for name, split in splits.items()}
        self.news: dict[ImageId, Failure | None] = {}
        """What this rank has not yet told the others. None is for a file that has come back."""

    def _path(self, image: ImageId) -> str:
        return self.splits[image.split].path(image.number)

    def note(self, split: str, indices: np.ndarray, failures: dict[int, str]) -> None:
        """Of the images that a batch asked for, all but `failures` have been read."""
        for index in indices[self.is_known[split][indices]].tolist():
            if index not in failures:
                self.news[ImageId(split, index)] = None
        for index, reason in failures.items():
            if self.known.get(ImageId(split, index)) != Failure(reason):
                self.news[ImageId(split, index)] = Failure(reason)

    def _take_in(self, news: Mapping[ImageId, Failure | None]) -> None:
        for image, failure in news.items():
            self.is_known[image.split][image.number] = failure is not None
            if failure is None:
                self.known.pop(image, None)
            else:
                self.known[image] = failure
        if self.comm.is_main and self.list_file:
            lines = sorted(f"{self._path(image)}\t{failure.reason}\n" for image, failure in self.known.items())
            if lines:
                write_text(self.list_file, "".join(lines))
            else:
                self.list_file.unlink(missing_ok=True)

    def share(self) -> None:
        """All ranks call this together, so all of them stop together."""
        news = {image: failure for found in self.comm.gather(self.news) for image, failure in found.items()}
        self.news = {}
        if not news:
            return
        for image, failure in news.items():
            if self.comm.is_main and failure and image not in self.known:
                log.warning("Cannot read %s: %s", self._path(image), failure.reason)
        self._take_in(news)
        for name, split in self.splits.items():
            count = sum(image.split == name and failure.counts for image, failure in self.known.items())
            if name != "test" and too_many(count, len(split)):  # Training is over by then, and its score says so.
                where = f"in {self.list_file}" if self.list_file else "above"
                raise DataError(
                    f"{count} of the {len(split)} {name} images cannot be read, which is over 1%. "
                    f"Mend or remove the files listed {where}."
                )

    def state_dict(self) -> dict[str, Any]:
        return {self._path(image): (*image, failure.reason) for image, failure in self.known.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Where the data has changed so that a file has another place, it is named again if it fails again."""
        earlier = {}
        for path, (split, number, reason) in state.items():
            if number < len(self.splits.get(split, ())) and self._path(ImageId(split, number)) == path:
                earlier[ImageId(split, number)] = Failure(reason, counts=False)
        self._take_in(earlier)
