"""The dataset from which the loader workers load samples, and the record of its unreadable files.

An image takes this path from disk to batch:

1. sampler.py chooses the indices of a batch, and prefetch.py divides them among the processes of workers.py.
2. In a worker, `ImageDataset.load` gets the file's bytes from a reader (readers/), and opens them (decode.py).
3. transforms.py chooses a crop, which is decoded or taken from the cache (cache.py), resized and augmented.
4. The uint8 result is written straight into a shared buffer, which prefetch.py copies to the device.
5. On the device, mixup.py normalises, erases and mixes the batch.

The random choices in steps 2 to 4 depend only on the seed, the epoch and the sample's position in the epoch.
"""

import contextlib
import dataclasses
import logging
import mmap
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imtrain.data.cache import RESIZED_VARIANT, Footprint, ImageCache, MultiScaleImage
from imtrain.data.decode import LazyImage, UnreadableImageError
from imtrain.data.formats import rgb_to_rgbx, rgbx_to_rgb
from imtrain.data.readers.split import Split
from imtrain.data.sampler import seeded_rngs
from imtrain.data.transforms import Augmentation, Preprocessing
from imtrain.distributed.comm import ProcessGroup
from imtrain.system.errors import DataError, UserError
from imtrain.system.files import write_text
from imtrain.system.sizes import Size

log = logging.getLogger("imtrain")

NUM_SAMPLED_IMAGES = 32  # For estimates of image sizes and memory use.
SKIPPED = -1  # The index of a row whose image is unreadable and was not replaced.
MAX_REPLACEMENTS = 100
PIXELS_PER_CHUNK = 2**17  # A chunk of this size stays in the CPU cache from one transform to the next.


def sampled_sizes(split: Split) -> list[Size]:
    """Return the sizes of a few evenly spaced images."""
    sizes = []
    for index in _sampled_indices(split):
        with contextlib.suppress(UnreadableImageError):
            image = split.open(index)
            sizes.append(Size(image.height, image.width))
    return sizes


def _sampled_indices(split: Split) -> list[int]:
    return np.linspace(0, len(split) - 1, NUM_SAMPLED_IMAGES).astype(int).tolist()


class LoadResult(NamedTuple):
    """What `ImageDataset.load` returns besides the pixels."""

    indices: np.ndarray
    """For each row, the index of the image that was loaded, which may be a replacement, or SKIPPED."""
    erase_boxes: np.ndarray
    """For each row, the box for random erasing."""
    failures: dict[int, str]
    """The error message of each unreadable image, by index."""


@dataclasses.dataclass
class ImageDataset:
    """A split together with its transform. It loads many samples at once, into a buffer that the caller provides."""

    split: Split
    preprocessing: Preprocessing
    max_size: Size
    """The largest image size that will be requested."""
    augmentation: Augmentation | None = None
    seed: int | None = None
    """With a seed (training), an unreadable image is replaced by a random one. Without (evaluation), it is skipped."""
    cache: ImageCache | None = None
    cache_offset: int = 0
    """The cache index of this split's first image. The splits share one cache."""

    def __post_init__(self) -> None:
        # Marks the images that have passed the damage check, which needs a full decode. Forked workers share it.
        self.is_verified = np.frombuffer(mmap.mmap(-1, len(self.split)), bool)
        # The --crop mode. Without augmentation there is none, and the evaluation transform is used.
        self.train_crop = self.preprocessing.crop if self.augmentation else None

    def load(self, indices: np.ndarray, epoch: int, positions: np.ndarray, out: np.ndarray) -> LoadResult:
        """Load and transform one image into each row of `out`, a uint8 array of shape (count, height, width, 4)."""
        result = LoadResult(indices.copy(), np.zeros((len(out), 4), np.int64), {})
        rngs = [] if self.seed is None else seeded_rngs((self.seed, epoch), positions.tolist())
        chunk_size = max(1, PIXELS_PER_CHUNK // Size(*out.shape[1:3]).pixels)
        with self.cache.access() if self.cache else contextlib.nullcontext(False) as has_cache:
            if not has_cache:
                self.cache = None
            for start in range(0, len(out), chunk_size):
                rows = slice(start, start + chunk_size)
                self._load_chunk(result.indices[rows], rngs[rows], out[rows], result.failures)
                if self.augmentation:
                    self.augmentation.apply_after_crop(out[rows], rngs[rows], result.erase_boxes[rows])
        return result

    def _load_chunk(
        self, indices: np.ndarray, rngs: list[random.Random], out: np.ndarray, failures: dict[int, str]
    ) -> None:
        """Fill `out` with crops, and overwrite the indices of the images that were replaced or skipped."""
        is_loaded = np.zeros(len(out), bool)
        if self.cache and self.train_crop in (None, "pad"):
            is_loaded = self.cache.copy_resized(self.cache_offset + indices, out)
        for row in np.flatnonzero(~is_loaded).tolist():
            indices[row] = self._load_or_replace(indices.item(row), rngs[row] if rngs else None, out[row], failures)

    def _load_or_replace(self, index: int, rng: random.Random | None, out: np.ndarray, failures: dict[int, str]) -> int:
        """Write one crop to `out`, and return the index of the image that it came from."""
        for _ in range(MAX_REPLACEMENTS):
            try:
                out[:] = self._crop(index, rng, Size(*out.shape[:2]))
                self.is_verified[index] = True
                return index
            except UnreadableImageError as error:
                failures[index] = str(error)
            if rng is None:
                return SKIPPED
            index = rng.randrange(len(self.split))
        index, reason = next(iter(failures.items()))
        path = self.split.path(index)
        raise UserError(f"almost all training images are unreadable, for example {path}: {reason}. Check --data_dir.")

    def _crop(self, index: int, rng: random.Random | None, size: Size) -> np.ndarray:
        if self.augmentation and rng and self.train_crop == "resized":
            return self.augmentation.random_resized_crop(self._open_multi_scale(index), size, rng)
        if self.augmentation and rng and self.train_crop == "fit":
            return self.augmentation.random_pad(self._resized(index, size), size, rng)
        return self._resized(index, size)

    def _resized(self, index: int, size: Size) -> np.ndarray:
        """Resize an image deterministically. The result is the same in every epoch, so it is cached as it is."""
        cache, cache_index = self.cache, self.cache_offset + index
        if cache and cache.size_of(cache_index) == list(size):
            if (cached := cache.get(cache_index, RESIZED_VARIANT)) is not None:
                return rgb_to_rgbx(cached)
        transform = self.preprocessing.resize_to_fit if self.train_crop == "fit" else self.preprocessing.eval_transform
        pixels = transform(self._open(index), size)
        if cache and cache.has_room(cache_index, pixels.size // 4):
            cache.put(cache_index, RESIZED_VARIANT, rgbx_to_rgb(pixels), size)
        return pixels

    def _open(self, index: int) -> LazyImage:
        return self.split.open(index, self.is_verified[index])

    def _open_multi_scale(self, index: int) -> MultiScaleImage:
        def common_reductions(image: LazyImage) -> list[int]:
            return self.augmentation.common_reductions(image, self.max_size) if self.augmentation else [1]

        return MultiScaleImage(lambda: self._open(index), common_reductions, self.cache, self.cache_offset + index)

    def sync_verified(self, comm: ProcessGroup) -> None:
        """Merge `is_verified` across the ranks, so that no rank repeats a damage check that another has done."""
        if comm.size > 1:
            for bits in comm.gather(np.packbits(self.is_verified)):
                self.is_verified |= np.unpackbits(bits, count=len(self.is_verified)).view(bool)

    def footprint(self, num_sizes: int = 1) -> Footprint:
        """Estimate the split's memory use from a few images. Progressive resizing requests `num_sizes` sizes."""
        sample, files, decoded = _sampled_indices(self.split), 0, 0
        for index in sample:
            with contextlib.suppress(UnreadableImageError):
                stored = self.split.read(index)
                files += len(stored) if isinstance(stored, bytes) else 0
                if self.train_crop == "resized":
                    decoded += self._open_multi_scale(index).cache_bytes()
                else:
                    decoded += num_sizes * 3 * self.max_size.pixels
        return Footprint(files * len(self.split) / len(sample), decoded * len(self.split) / len(sample))


# Unreadable files


class _ImageId(NamedTuple):
    split: str
    row: int


class _Failure(NamedTuple):
    reason: str
    is_confirmed: bool = True
    """False for a failure from before a resume. The file may have been fixed, so it counts only if it fails again."""


def too_many_unreadable(unreadable: int, total: int) -> bool:
    return unreadable > 5 and unreadable > total / 100


class UnreadableFiles:
    """Tracks the unreadable files of all ranks.

    It logs each file once, lists all of them in `list_file`, and stops the run when a split has too many.
    """

    def __init__(self, splits: Mapping[str, Split], comm: ProcessGroup, list_file: Path | None = None) -> None:
        self.splits, self.comm, self.list_file = splits, comm, list_file
        self.known: dict[_ImageId, _Failure] = {}
        """The failures that have been synchronised, which are the same on all ranks."""
        self.is_known = {name: np.zeros(len(split), bool) for name, split in splits.items()}
        self.unsynced: dict[_ImageId, _Failure | None] = {}
        """This rank's changes since the last synchronisation. None marks a file that has become readable again."""

    def record_batch(self, split: str, indices: np.ndarray, failures: dict[int, str]) -> None:
        """Record that the images in `indices` were read successfully, except for those in `failures`."""
        for index in indices[self.is_known[split][indices]].tolist():
            if index not in failures:
                self.unsynced[_ImageId(split, index)] = None
        for index, reason in failures.items():
            if self.known.get(_ImageId(split, index)) != _Failure(reason):
                self.unsynced[_ImageId(split, index)] = _Failure(reason)

    def sync_ranks(self) -> None:
        """Exchange the recorded changes. All ranks must call this, and all raise if too many files are unreadable."""
        changes = {image: failure for each in self.comm.gather(self.unsynced) for image, failure in each.items()}
        self.unsynced = {}
        if not changes:
            return
        for image, failure in changes.items():
            if self.comm.is_main and failure and image not in self.known:
                log.warning("Cannot read %s: %s", self._path(image), failure.reason)
        self._apply(changes)
        for name, split in self.splits.items():
            count = sum(image.split == name and failure.is_confirmed for image, failure in self.known.items())
            # The test split is read after training has finished, and its result reports the skipped images.
            if name != "test" and too_many_unreadable(count, len(split)):
                where = f"in {self.list_file}" if self.list_file else "above"
                raise DataError(
                    f"{count} of the {len(split)} {name} images cannot be read, which is over 1%. "
                    f"Fix or remove the files listed {where}."
                )

    def state_dict(self) -> dict[str, Any]:
        return {self._path(image): (*image, failure.reason) for image, failure in self.known.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the failures. A file whose index has changed is dropped, and is logged again if it fails again."""
        restored = {}
        for path, (split, row, reason) in state.items():
            if row < len(self.splits.get(split, ())) and self._path(_ImageId(split, row)) == path:
                restored[_ImageId(split, row)] = _Failure(reason, is_confirmed=False)
        self._apply(restored)

    def _apply(self, changes: Mapping[_ImageId, _Failure | None]) -> None:
        for image, failure in changes.items():
            self.is_known[image.split][image.row] = failure is not None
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

    def _path(self, image: _ImageId) -> str:
        return self.splits[image.split].path(image.row)
