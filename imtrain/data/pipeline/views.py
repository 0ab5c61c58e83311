"""Make the views of images for their positions in an epoch. This is all that a loader worker does."""

import contextlib
import dataclasses
import mmap
import random
from typing import NamedTuple

import numpy as np

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.augment import Augmentation
from imtrain.data.pipeline.cache import FIXED_VIEW, ImageCache
from imtrain.data.pipeline.cache_budget import Footprint
from imtrain.data.pipeline.decode import Picture, Unreadable
from imtrain.data.pipeline.labelled import LabelledImages, sampled_indices
from imtrain.data.pipeline.pixels import with_padding, without_padding
from imtrain.data.pipeline.preprocessing import Preprocessing
from imtrain.data.pipeline.sampler import keyed_randoms
from imtrain.data.pipeline.scales import ScaledPicture
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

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
class Views:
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
        self.is_sound = np.frombuffer(mmap.mmap(-1, len(self.split)), bool)
        self.crop = self.preprocessing.crop if self.augmentation else None

    def share_checks(self, cluster: Cluster) -> None:
        """Spare each rank the checks that the others have made."""
        if cluster.size > 1:
            for theirs in cluster.gather(np.packbits(self.is_sound)):
                self.is_sound |= np.unpackbits(theirs, count=len(self.is_sound)).view(bool)

    def footprint(self, sizes: int = 1) -> Footprint:
        """From a sample of the images, for a run that asks for that many `sizes` in turn."""
        sample, files, decoded = sampled_indices(self.split), 0, 0
        for index in sample:
            with contextlib.suppress(Unreadable):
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
        rngs = [] if self.seed is None else keyed_randoms((self.seed, epoch), positions.tolist())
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
                self.is_sound[index] = True
                return index
            except Unreadable as error:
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
        return self.split.open(index, self.is_sound[index])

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
