"""A cache of decoded images, in memory that all the workers and ranks of a node share."""

import contextlib
import fcntl
import mmap
import os
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from imtrain.data.decode import Box, Picture, PngPicture, whole
from imtrain.data.formats import as_words, shown_to_pillow, with_padding, without_padding
from imtrain.distributed.comm import ProcessGroup
from imtrain.system import linux
from imtrain.system.hardware import Memory, job_memory
from imtrain.system.sizes import Size

# How much memory the cache may take: at the start, and as the machine fills up.


PAGE_TABLE_SHARE = 1 / 512  # What each process that reads the cache spends on its addresses.
SMALL_SHARE = 1 / 8  # A cache of this share of the free memory harms no one.
LEFT_FREE, LAST_RESERVE = 1 / 4, 1 / 10  # Of the total.


class Footprint(NamedTuple):
    """An estimate for some images, in bytes."""

    files: float
    decoded: float


def node_budget(needed: Footprint, free: int, processes: int) -> int:
    """The most that the caches of all the ranks on a node may hold."""
    half = free / 2 / (1 + processes * PAGE_TABLE_SHARE)
    if needed.files < free < needed.decoded:
        # The system holds the other images' files in memory. Pushing those out would cost more than decoding does.
        return int(min(half, (free - needed.files) / (1 - needed.files / needed.decoded)))
    return int(half)


def may_grow(held: int, memory: Memory) -> bool:
    """No cache outgrows the free memory, and however many runs start at once, they leave a part of it free."""
    return held < SMALL_SHARE * memory.free or memory.free > max(held, LEFT_FREE * memory.total)


def must_give_back(held: int, memory: Memory) -> bool:
    return memory.free < min(held, LAST_RESERVE * memory.total)


# Decoded images in memory that all the workers and ranks of a node share.
#
# The cache fills during the first epoch and ends with the run, so it is never stale. Images lie end to end, at three
# bytes a pixel, and nothing is replaced: in a random order, any images are as good to keep as any others.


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

    def __init__(self, images: int, own_bytes: int, comm: ProcessGroup) -> None:
        self.start = table_bytes(images)
        self.file, place, self.sharers, most_bytes = _node_file(comm)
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


def _node_file(comm: ProcessGroup) -> tuple[int, int, int, int]:
    """A file in memory, this rank's number among the ranks that share it, how many they are, and its largest size."""
    name = f"imtrain-cache-{secrets.token_hex(8)}"
    own, most_bytes = linux.memory_file(name)
    # Ranks in separate containers cannot open each other's descriptors.
    container, handle = (comm.node.name, linux.pid_namespace()), (os.getpid(), own, name)
    sharers = [theirs for place, theirs in comm.gather((container, handle)) if place == container]
    most_bytes = min(comm.gather(most_bytes))  # So that all ranks divide the file alike.
    shared = linux.open_memory_file_of(*sharers[0])
    comm.barrier()
    if shared is None:  # Then this rank's part of its own file is all that it uses.
        shared = os.dup(own)
    os.close(own)
    return shared, sharers.index(handle), len(sharers), most_bytes


# A picture for random crops, served from the few scales that most of its crops need.
#
# Which scale a crop is cut from does not depend on the cache, so neither does any pixel.


UsualShrinks = Callable[[Picture], list[int]]
"""The reductions that most crops of a picture ask for, the weakest first."""


class ScaledPicture:
    def __init__(
        self, open_file: Callable[[], Picture], usual_shrinks: UsualShrinks, cache: ImageCache | None, image: int
    ) -> None:
        self.open_file, self.cache, self.image = open_file, cache, image
        self.file: Picture | None = None
        self.is_known = cache is not None and min(cache.size_of(image)) > 0
        if cache and self.is_known:
            self.height, self.width = cache.size_of(image)
            self.decodes_reduced: bool = cache.decodes_reduced.item(image)
        else:
            self.file = open_file()
            self.height, self.width, self.decodes_reduced = self.file.height, self.file.width, self.file.decodes_reduced
        self.usual = usual_shrinks(self)

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        if shrink < self.usual[0]:  # A rare small crop. It is not worth four times the memory.
            return self._opened().region(box, shrink)
        if not self.decodes_reduced:
            shrink = self.usual[0]
        kept = self.cache.get(self.image, FORMS[shrink]) if self.cache else None
        if kept is None and self.cache:
            # The other usual scales too, while the file is at hand.
            for each in [shrink] if self.is_known else {shrink, *self.usual}:
                self._keep(self.cache, each)
            kept = self.cache.get(self.image, FORMS[shrink])
        return self._decoded(box, shrink) if kept is None else with_padding(box.cut(kept, shrink))

    def kept_bytes(self) -> int:
        return sum(3 * self._size_at(shrink).pixels for shrink in self.usual)

    def _size_at(self, shrink: int) -> Size:
        return Size(self.height // shrink, self.width // shrink)

    def _opened(self) -> Picture:
        self.file = self.file or self.open_file()
        return self.file

    def _decoded(self, box: Box, shrink: int) -> np.ndarray:
        if self.decodes_reduced or shrink == 1:
            return self._opened().region(box, shrink)
        return box.cut(np.array(shown_to_pillow(self._opened().region(whole(self))).reduce(shrink)), shrink)

    def _keep(self, cache: ImageCache, shrink: int) -> None:
        if not cache.has_room(self.image, self._size_at(shrink).pixels):
            return
        file = self._opened()
        if isinstance(file, PngPicture) and shrink == 1:
            rgb = file.rgb()  # That saves adding the padding and taking it off.
        else:
            rgb = without_padding(self._decoded(whole(self), shrink))
        cache.decodes_reduced[self.image] = self.decodes_reduced
        cache.put(self.image, FORMS[shrink], rgb, Size(self.height, self.width))
