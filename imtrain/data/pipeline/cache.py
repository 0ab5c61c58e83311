"""Decoded images in memory that all the workers and ranks of a node share.

The cache fills during the first epoch and ends with the run, so it is never stale. Images lie end to end, at three
bytes a pixel, and nothing is replaced: in a random order, any images are as good to keep as any others.
"""

import contextlib
import fcntl
import mmap
import os
import secrets
import time
from collections.abc import Iterator

import numpy as np

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.cache_budget import may_grow, must_give_back
from imtrain.data.pipeline.pixels import as_words
from imtrain.system import linux
from imtrain.system.hardware import job_memory
from imtrain.system.sizes import Size

# An image can be kept in several forms: decoded at 1/1, 1/2, 1/4 or 1/8, and as a view that no chance changes.
FORMS = {1: 0, 2: 1, 4: 2, 8: 3}
FIXED_VIEW = 4
ABSENT = 0
ROW = np.dtype(
    [("offsets", "i8", 5), ("shapes", "i4", (5, 2)), ("size", "i4", 2), ("decodes_reduced", "?"), ("is_refused", "?")],
    align=True,
)
HEADER_BYTES = 64  # Its first byte says whether the cache has been given back.
SECONDS_BETWEEN_LOOKS = 0.25


def table_bytes(images: int) -> int:
    return HEADER_BYTES + images * ROW.itemsize


class ImageCache:
    """All ranks make it together. Each may add `own_bytes`, and reads what the others have added.

    Making it raises OSError where the system offers no such memory.
    """

    def __init__(self, images: int, own_bytes: int, cluster: Cluster) -> None:
        self.start = table_bytes(images)
        self.file, place, self.sharers, most_bytes = _node_file(cluster)
        own_bytes = min(own_bytes, most_bytes // self.sharers)
        length = self.start + self.sharers * own_bytes + 1  # The last pixel, too, is read with the byte after it.
        try:
            self._lock(fcntl.LOCK_UN)  # To fail here, and not in a worker, if the file cannot be locked.
            os.ftruncate(self.file, length)
            self.memory = mmap.mmap(self.file, length)
        except OSError:
            os.close(self.file)
            raise
        rows = np.ndarray(images, ROW, self.memory, HEADER_BYTES)
        self.offsets, self.shapes = rows["offsets"], rows["shapes"]
        self.sizes, self.decodes_reduced, self.is_refused = rows["size"], rows["decodes_reduced"], rows["is_refused"]
        # The file's position is where this rank's next image goes. Its workers share the position and move it in one
        # step, so none of them ever waits for another.
        self.own_start = os.lseek(self.file, self.start + place * own_bytes, os.SEEK_SET)
        self.end = self.own_start + own_bytes
        self.may_grow, self.next_look = False, 0.0

    @property
    def is_given_back(self) -> bool:
        return bool(self.memory[0])

    def _lock(self, operation: int) -> None:
        fcntl.lockf(self.file, operation, 1)  # On the first byte. Such a lock ends with a worker that is killed.

    @contextlib.contextmanager
    def in_use(self) -> Iterator[bool]:
        """Pixels may be read and added only inside this block, and only if it yields True."""
        self._lock(fcntl.LOCK_SH)
        try:
            yield not self.is_given_back
        finally:
            self._lock(fcntl.LOCK_UN)
            self._watch_memory()
            if self.is_given_back:
                self._free_unless_in_use()

    def _free_unless_in_use(self) -> None:
        """Cutting the file short frees its memory on any system, but would crash a process that is reading it."""
        with contextlib.suppress(BlockingIOError, PermissionError):  # Then the last reader comes here too.
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(self.file, self.start)
            self._lock(fcntl.LOCK_UN)

    def _position(self) -> int:
        return linux.advance_position(self.file, 0)

    def _watch_memory(self) -> None:
        """Other programs, and other runs' caches, need memory too."""
        if time.monotonic() < self.next_look:
            return
        self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        # The ranks add images at the same pace. Not every system tells how much of a sparse file is in use.
        held, memory = self.sharers * (self._position() - self.own_start), job_memory()
        self.may_grow = may_grow(held, memory)
        if must_give_back(held, memory):
            self.memory[0] = True

    def give_back(self) -> None:
        self.memory[0] = True
        self._free_unless_in_use()

    def has_room(self, image: int, pixels: int) -> bool:
        self._watch_memory()
        fits = self.may_grow and not self.is_given_back and self._position() + 3 * pixels <= self.end
        self.is_refused[image] = not fits
        return fits

    def put(self, image: int, form: int, rgb: np.ndarray, size: Size) -> None:
        """Keep an array of (height, width, 3), unless another worker has just taken the room."""
        end = linux.advance_position(self.file, rgb.size)
        if end <= self.end:  # Not by pwrite, which is a little faster but lets only one worker write at a time.
            linux.allocate_pages(self.memory, end - rgb.size, end)
            np.ndarray(rgb.shape, np.uint8, self.memory, end - rgb.size)[:] = rgb
            self.shapes[image, form] = rgb.shape[:2]
            self.offsets[image, form] = end - rgb.size  # Only now, as it tells the readers that the pixels are there.
            self.sizes[image] = size

    def size_of(self, image: int) -> list[int]:
        """As given to `put`: the size of the whole image, or the size that its fixed view was made for."""
        return self.sizes[image].tolist()

    def get(self, image: int, form: int) -> np.ndarray | None:
        offset = self.offsets.item(image, form)
        if offset == ABSENT:
            return None
        return np.ndarray((*self.shapes[image, form].tolist(), 3), np.uint8, self.memory, offset)

    def copy_fixed_views(self, images: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fill the rows of `out` for which a view of its size is kept. Returns which those are."""
        height, width = out.shape[1:3]
        is_kept = (self.sizes[images] == (height, width)).all(1)
        if is_kept.any():
            starts = len(self.memory) - 3 * height * width
            view_at = np.ndarray((starts, height, width), "<u4", self.memory, strides=(1, 3 * width, 3))
            as_words(out)[is_kept] = view_at[self.offsets[images[is_kept], FIXED_VIEW]]
        return is_kept

    def share_that_fits(self, images: int) -> float:
        """Of the first so many, as far as is known."""
        return 0 if self.is_given_back else 1 - float(self.is_refused[:images].mean())

    def close(self) -> None:
        self.give_back()  # The next fold wants the memory before Python has collected this object.
        os.close(self.file)


def _node_file(cluster: Cluster) -> tuple[int, int, int, int]:
    """A file in memory, this rank's number among the ranks that share it, how many they are, and its largest size."""
    name = f"imtrain-cache-{secrets.token_hex(8)}"
    own, most_bytes = linux.memory_file(name)
    # Ranks in separate containers cannot open each other's descriptors.
    container, handle = (cluster.node.name, linux.pid_namespace()), (os.getpid(), own, name)
    sharers = [theirs for place, theirs in cluster.gather((container, handle)) if place == container]
    most_bytes = min(cluster.gather(most_bytes))  # So that all ranks divide the file alike.
    shared = linux.open_memory_file_of(*sharers[0])
    cluster.barrier()
    if shared is None:  # Then this rank's part of its own file is all that it uses.
        shared = os.dup(own)
    os.close(own)
    return shared, sharers.index(handle), len(sharers), most_bytes
