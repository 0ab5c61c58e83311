"""Decoded images in memory that all the workers and ranks of a node share.

The cache fills during the first epoch and ends with the run, so it is never stale. Images lie end to end, at three
bytes a pixel, and nothing is replaced: in a random order, any images are as good to keep as any others.
"""

import contextlib
import mmap
import os
import time

import numpy as np

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.cache_budget import may_grow, must_give_back
from imtrain.data.pipeline.pixels import as_words
from imtrain.system.arithmetic import divide_up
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
BLOCK_BYTES = 512  # The unit of st_blocks.
MADV_POPULATE_WRITE = 23  # Python's mmap has no name for it.


def table_bytes(images: int) -> int:
    return HEADER_BYTES + images * ROW.itemsize


class ImageCache:
    """All ranks make it together. Each may add `own_bytes`, and reads what the others have added."""

    def __init__(self, images: int, own_bytes: int, cluster: Cluster) -> None:
        self.start = table_bytes(images)
        self.file, place, sharers = _node_file(cluster)
        length = self.start + sharers * own_bytes + 1  # The last pixel, too, is read with the byte after it.
        os.ftruncate(self.file, length)
        self.memory = mmap.mmap(self.file, length)
        rows = np.ndarray(images, ROW, self.memory, HEADER_BYTES)
        self.offsets, self.shapes = rows["offsets"], rows["shapes"]
        self.sizes, self.decodes_reduced, self.is_refused = rows["size"], rows["decodes_reduced"], rows["is_refused"]
        # The file's position is where this rank's next image goes. Its workers share the position and move it in one
        # step, so there is no lock for a dying worker to take with it.
        self.end = os.lseek(self.file, self.start + place * own_bytes, os.SEEK_SET) + own_bytes
        self.may_grow, self.next_look = False, 0.0

    @property
    def is_given_back(self) -> bool:
        """From then on, all that was read from the cache may turn to zeros."""
        return bool(self.memory[0])

    def watch_memory(self) -> None:
        """Other programs, and other runs' caches, need memory too."""
        if time.monotonic() < self.next_look:
            return
        self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        held, memory = os.fstat(self.file).st_blocks * BLOCK_BYTES, job_memory()
        self.may_grow = may_grow(held, memory)
        if must_give_back(held, memory):
            self.give_back()

    def give_back(self) -> None:
        self.memory[0] = True
        # The table stays, so that a worker which is using it finds shapes that make sense.
        first_page = divide_up(self.start, mmap.PAGESIZE) * mmap.PAGESIZE
        if first_page < len(self.memory):
            self.memory.madvise(mmap.MADV_REMOVE, first_page)

    def has_room(self, image: int, pixels: int) -> bool:
        self.watch_memory()
        fits = self.may_grow and not self.is_given_back and os.lseek(self.file, 0, os.SEEK_CUR) + 3 * pixels <= self.end
        self.is_refused[image] = not fits
        return fits

    def put(self, image: int, form: int, rgb: np.ndarray, size: Size) -> None:
        """Keep an array of (height, width, 3), unless another worker has just taken the room."""
        end = os.lseek(self.file, rgb.size, os.SEEK_CUR)
        if end <= self.end:  # Not by pwrite, which is a little faster but lets only one worker write at a time.
            self._allocate(end - rgb.size, end)
            np.ndarray(rgb.shape, np.uint8, self.memory, end - rgb.size)[:] = rgb
            self.shapes[image, form] = rgb.shape[:2]
            self.offsets[image, form] = end - rgb.size  # Only now, as it tells the readers that the pixels are there.
            self.sizes[image] = size

    def _allocate(self, start: int, end: int) -> None:
        """One call costs less than a fault for each page. It is only a hint, which Linux has known since 5.14."""
        first_page = start - start % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            self.memory.madvise(MADV_POPULATE_WRITE, first_page, end - first_page)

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


def _node_file(cluster: Cluster) -> tuple[int, int, int]:
    """A descriptor of a file in memory, this rank's number among those that share it, and how many they are.

    A memfd is not bound by the size of /dev/shm, and is freed however the run ends.
    """
    own = os.memfd_create("imtrain-cache")
    # Ranks in separate containers cannot open each other's descriptors.
    place, own_path = (cluster.node.name, os.stat("/proc/self/ns/pid").st_ino), f"/proc/{os.getpid()}/fd/{own}"
    paths = [path for other, path in cluster.gather((place, own_path)) if other == place]
    shared = os.open(paths[0], os.O_RDWR)
    cluster.barrier()
    os.close(own)
    return shared, paths.index(own_path), len(paths)
