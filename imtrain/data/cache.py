"""A cache of decoded images, in memory that all the workers and ranks of a node share.

The cache sits between the decoder (decode.py) and the transforms, and never changes a pixel. For random resized crops
it stores the whole image at the scales that most crops need (`MultiScaleImage`). In all other cases the resizing is
deterministic, so it stores the resized image (dataset.py).

It fills during the first epoch and is dropped when the run ends, so it is never stale. Images are appended to one
shared file at three bytes per pixel. Nothing is evicted: with a random order, every image is equally worth keeping.
"""

import contextlib
import fcntl
import mmap
import os
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from imtrain.data.decode import Box, LazyImage, PngImage, full_box
from imtrain.data.formats import as_uint32, pillow_view, rgb_to_rgbx, rgbx_to_rgb
from imtrain.distributed.comm import ProcessGroup
from imtrain.system import linux
from imtrain.system.hardware import Memory, job_memory
from imtrain.system.sizes import Size

PAGE_TABLE_OVERHEAD = 1 / 512  # Per cached byte, in each process that reads the cache.
ALWAYS_GROW_FRACTION = 1 / 8  # A cache that is smaller than this fraction of the free memory may always grow.
STOP_GROWING_FRACTION, RELEASE_FRACTION = 1 / 4, 1 / 10  # Thresholds for the free memory, as fractions of the total.
MEMORY_CHECK_SECONDS = 0.25

# An image can be stored in five variants: decoded at each reduction factor, and resized to the input size.
VARIANT_OF_REDUCTION = {1: 0, 2: 1, 4: 2, 8: 3}
RESIZED_VARIANT = 4

# The shared file holds a header, then a table with a row for each image, then one segment of pixels for each rank.
HEADER_BYTES = 64  # The first byte says whether the cache has been released.
TABLE_ROW = np.dtype(
    [
        ("offsets", "i8", 5),  # For each variant. Zero means that it is not cached.
        ("shapes", "i4", (5, 2)),
        ("size", "i4", 2),
        ("supports_reduction", "?"),
        ("did_not_fit", "?"),
    ],
    align=True,
)


# The memory budget


class Footprint(NamedTuple):
    """The estimated size of a set of images in bytes, as files and in the cache."""

    files: float
    decoded: float


def node_budget(needed: Footprint, free: int, processes: int) -> int:
    """Return how many bytes all the ranks of a node may cache together."""
    half = free / 2 / (1 + processes * PAGE_TABLE_OVERHEAD)
    if needed.files < free < needed.decoded:
        # Leave room in the page cache for the files of the uncached images: disk reads cost more than decoding.
        return int(min(half, (free - needed.files) / (1 - needed.files / needed.decoded)))
    return int(half)


def may_grow(cached_bytes: int, memory: Memory) -> bool:
    """Keep the cache smaller than the free memory, and leave memory free however many runs start at once."""
    is_small = cached_bytes < ALWAYS_GROW_FRACTION * memory.free
    return is_small or memory.free > max(cached_bytes, STOP_GROWING_FRACTION * memory.total)


def must_release(cached_bytes: int, memory: Memory) -> bool:
    return memory.free < min(cached_bytes, RELEASE_FRACTION * memory.total)


def table_bytes(num_images: int) -> int:
    return HEADER_BYTES + num_images * TABLE_ROW.itemsize


# The shared storage


class ImageCache:
    """Stores RGB arrays by image index and variant.

    All ranks construct it together. Each may add up to `bytes_per_rank`, and can read what the others on its node have
    added. The constructor raises OSError if the system provides no suitable shared memory.
    """

    def __init__(self, num_images: int, bytes_per_rank: int, comm: ProcessGroup) -> None:
        self.table_end = table_bytes(num_images)
        self.fd, segment, self.num_segments, max_bytes = _open_node_file(comm)
        bytes_per_rank = min(bytes_per_rank, max_bytes // self.num_segments)
        length = self.table_end + self.num_segments * bytes_per_rank + 1  # The last pixel is read as four bytes too.
        try:
            self._lock(fcntl.LOCK_UN)  # If the file cannot be locked, fail here and not in a worker.
            os.ftruncate(self.fd, length)
            self.memory = mmap.mmap(self.fd, length)
        except OSError:
            os.close(self.fd)
            raise
        table = np.ndarray(num_images, TABLE_ROW, self.memory, HEADER_BYTES)
        self.offsets, self.shapes, self.sizes = table["offsets"], table["shapes"], table["size"]
        self.supports_reduction, self.did_not_fit = table["supports_reduction"], table["did_not_fit"]
        # The file position is where this rank's next image goes. Its workers share the position and advance it
        # atomically, so they never wait for each other.
        self.segment_start = os.lseek(self.fd, self.table_end + segment * bytes_per_rank, os.SEEK_SET)
        self.segment_end = self.segment_start + bytes_per_rank
        self.is_growing, self.next_memory_check = False, 0.0

    @property
    def is_released(self) -> bool:
        return bool(self.memory[0])

    @contextlib.contextmanager
    def access(self) -> Iterator[bool]:
        """Keep the memory from being freed. Pixels may be read or added only in this block, and if it yields True."""
        self._lock(fcntl.LOCK_SH)
        try:
            yield not self.is_released
        finally:
            self._lock(fcntl.LOCK_UN)
            self._check_memory()
            if self.is_released:
                self._free_if_unused()

    def size_of(self, index: int) -> list[int]:
        """Return the `size` that was passed to `put`, or zeros if the image is not cached."""
        return self.sizes[index].tolist()

    def get(self, index: int, variant: int) -> np.ndarray | None:
        offset = self.offsets.item(index, variant)
        if offset == 0:
            return None
        return np.ndarray((*self.shapes[index, variant].tolist(), 3), np.uint8, self.memory, offset)

    def copy_resized(self, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Copy the images that are cached at the size of the RGBX batch `out` into it. Return a mask of those rows."""
        height, width = out.shape[1:3]
        is_cached = (self.sizes[indices] == (height, width)).all(1)
        if is_cached.any():
            # A view with an image at every byte offset, so that one indexing operation gathers all of them.
            num_offsets = len(self.memory) - 3 * height * width
            image_at = np.ndarray((num_offsets, height, width), "<u4", self.memory, strides=(1, 3 * width, 3))
            as_uint32(out)[is_cached] = image_at[self.offsets[indices[is_cached], RESIZED_VARIANT]]
        return is_cached

    def has_room(self, index: int, num_pixels: int) -> bool:
        """Return whether an image may be added, and record the answer for `cached_fraction`."""
        self._check_memory()
        fits = self.is_growing and not self.is_released and self._position() + 3 * num_pixels <= self.segment_end
        self.did_not_fit[index] = not fits
        return fits

    def put(self, index: int, variant: int, rgb: np.ndarray, size: Size) -> None:
        """Store an array of shape (height, width, 3), unless another worker has just taken the remaining room.

        `size` is the full size of the image or, for RESIZED_VARIANT, the input size for which it was resized.
        """
        end = linux.advance_position(self.fd, rgb.size)
        if end <= self.segment_end:
            # pwrite would be slightly faster, but it lets only one worker write at a time.
            linux.allocate_pages(self.memory, end - rgb.size, end)
            np.ndarray(rgb.shape, np.uint8, self.memory, end - rgb.size)[:] = rgb
            self.shapes[index, variant] = rgb.shape[:2]
            self.offsets[index, variant] = end - rgb.size  # This publishes the pixels, so it must follow them.
            self.sizes[index] = size

    def cached_fraction(self, num_images: int) -> float:
        """Return the fraction of the first `num_images` that fit, counting any that have not been loaded yet."""
        return 0 if self.is_released else 1 - float(self.did_not_fit[:num_images].mean())

    def release(self) -> None:
        """Disable the cache in all processes, and free its memory as soon as none is using it."""
        self.memory[0] = True
        self._free_if_unused()

    def close(self) -> None:
        self.release()  # The next fold needs the memory before this object is garbage-collected.
        os.close(self.fd)

    def _lock(self, operation: int) -> None:
        fcntl.lockf(self.fd, operation, 1)  # On the first byte. The system drops the lock if a worker is killed.

    def _position(self) -> int:
        return linux.advance_position(self.fd, 0)

    def _check_memory(self) -> None:
        """Stop growing, or release the cache, when other programs or other runs need the memory."""
        if time.monotonic() < self.next_memory_check:
            return
        self.next_memory_check = time.monotonic() + MEMORY_CHECK_SECONDS
        # Not every system reports how much of a sparse file is in use, but all ranks fill theirs at the same pace.
        cached_bytes, memory = self.num_segments * (self._position() - self.segment_start), job_memory()
        self.is_growing = may_grow(cached_bytes, memory)
        if must_release(cached_bytes, memory):
            self.memory[0] = True

    def _free_if_unused(self) -> None:
        """Truncate the file. That frees its memory on every system, but would crash a process that is reading it."""
        with contextlib.suppress(BlockingIOError, PermissionError):  # In that case, the last reader frees it.
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(self.fd, self.table_end)
            self._lock(fcntl.LOCK_UN)


def _open_node_file(comm: ProcessGroup) -> tuple[int, int, int, int]:
    """Open an in-memory file that the ranks of this node share.

    Return its descriptor, this rank's index among those ranks, their number, and the file's maximum size.
    """
    name = f"imtrain-cache-{secrets.token_hex(8)}"
    local_fd, max_bytes = linux.memory_file(name)
    # Ranks in separate containers cannot open each other's descriptors.
    container, handle = (comm.node.name, linux.pid_namespace()), (os.getpid(), local_fd, name)
    handles = [each for where, each in comm.gather((container, handle)) if where == container]
    max_bytes = min(comm.gather(max_bytes))  # All ranks must divide the file in the same way.
    shared_fd = linux.open_memory_file_of(*handles[0])
    comm.barrier()
    if shared_fd is None:  # This rank then uses only its own segment of its own file.
        shared_fd = os.dup(local_fd)
    os.close(local_fd)
    return shared_fd, handles.index(handle), len(handles), max_bytes


# Random crops from the cache


class MultiScaleImage:
    """A `LazyImage` that serves crops from the few scales that most of them need, and caches those scales.

    The scale from which a crop is taken does not depend on what is cached, so the pixels do not either. The file is
    opened only if the cache cannot serve the crop.
    """

    def __init__(
        self,
        open_file: Callable[[], LazyImage],
        common_reductions: Callable[[LazyImage], list[int]],
        cache: ImageCache | None,
        index: int,
    ) -> None:
        self.open_file, self.cache, self.index = open_file, cache, index
        self.file: LazyImage | None = None
        self.was_cached = cache is not None and min(cache.size_of(index)) > 0
        if cache and self.was_cached:
            self.height, self.width = cache.size_of(index)
            self.supports_reduction: bool = cache.supports_reduction.item(index)
        else:
            self.file = open_file()
            self.height, self.width = self.file.height, self.file.width
            self.supports_reduction = self.file.supports_reduction
        self.reductions = common_reductions(self)

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        if reduction < self.reductions[0]:  # Such small crops are too rare to be worth four times the memory.
            return self._opened().region(box, reduction)
        if not self.supports_reduction:
            reduction = self.reductions[0]
        cached = self.cache.get(self.index, VARIANT_OF_REDUCTION[reduction]) if self.cache else None
        if cached is None and self.cache:
            # The first time, store the other common scales too, so that the file is read only once.
            for factor in [reduction] if self.was_cached else {reduction, *self.reductions}:
                self._store(self.cache, factor)
            cached = self.cache.get(self.index, VARIANT_OF_REDUCTION[reduction])
        return self._decode(box, reduction) if cached is None else rgb_to_rgbx(box.crop(cached, reduction))

    def cache_bytes(self) -> int:
        """Return how much memory the common scales take in the cache."""
        return sum(3 * self._num_pixels(reduction) for reduction in self.reductions)

    def _num_pixels(self, reduction: int) -> int:
        return (self.height // reduction) * (self.width // reduction)

    def _opened(self) -> LazyImage:
        self.file = self.file or self.open_file()
        return self.file

    def _decode(self, box: Box, reduction: int) -> np.ndarray:
        if self.supports_reduction or reduction == 1:
            return self._opened().region(box, reduction)
        reduced = pillow_view(self._opened().region(full_box(self))).reduce(reduction)
        return box.crop(np.array(reduced), reduction)

    def _store(self, cache: ImageCache, reduction: int) -> None:
        if not cache.has_room(self.index, self._num_pixels(reduction)):
            return
        file = self._opened()
        if isinstance(file, PngImage) and reduction == 1:
            rgb = file.rgb()  # This avoids converting to RGBX and back.
        else:
            rgb = rgbx_to_rgb(self._decode(full_box(self), reduction))
        cache.supports_reduction[self.index] = self.supports_reduction
        cache.put(self.index, VARIANT_OF_REDUCTION[reduction], rgb, Size(self.height, self.width))
