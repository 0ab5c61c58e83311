"""Decoded images in memory that all the workers and ranks of a node share.

The cache fills during the first epoch and ends with the run, so it is never stale. It changes no pixel.
"""

import mmap
import os
from collections.abc import Callable

import numpy as np

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.decode import ArrayPicture, Box, Picture, whole
from imtrain.data.pipeline.labelled import LabelledImages, sampled_sizes
from imtrain.system.errors import UserError
from imtrain.system.hardware import available_memory

AUTO_LIMIT = 2**30


class ImageCache:
    """A slot of equal size for each image. An image that is larger than a slot is not kept."""

    def __init__(self, images: int, slot_pixels: int, cluster: Cluster) -> None:
        self.slot_pixels = slot_pixels
        shape_bytes, slot_bytes = 2 * 4, 4 * slot_pixels
        memory = _node_memory(images * (shape_bytes + slot_bytes), cluster)
        self.shapes = np.ndarray((images, 2), np.int32, memory)
        self.slots = np.ndarray((images, slot_pixels, 4), np.uint8, memory, self.shapes.nbytes)

    def get(self, index: int) -> np.ndarray | None:
        height, width = self.shapes[index].tolist()
        return self.slots[index, : height * width].reshape(height, width, 4) if height and width else None

    def put(self, index: int, pixels: np.ndarray) -> None:
        self.slots[index, : pixels.size // 4].reshape(pixels.shape)[:] = pixels
        self.shapes[index] = pixels.shape[:2]  # Last, as it tells the readers that the pixels are there.


class CachedPicture:
    def __init__(self, open_file: Callable[[], Picture], index: int, cache: ImageCache) -> None:
        self.open_file, self.index, self.cache = open_file, index, cache
        kept = cache.get(index)
        self.source = open_file() if kept is None else ArrayPicture(kept)
        self.is_kept = kept is not None
        self.height, self.width = self.source.height, self.source.width

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        # A reduced decode gives other pixels than the kept ones, and results must not depend on the cache.
        if shrink > 1:
            return (self.open_file() if self.is_kept else self.source).region(box, shrink)
        if self.is_kept or self.height * self.width > self.cache.slot_pixels:
            return self.source.region(box)
        pixels = self.source.region(whole(self.source))
        self.cache.put(self.index, pixels)
        return box.cut(pixels)


def _node_memory(size: int, cluster: Cluster) -> mmap.mmap:
    """A memfd is not bound by the size of /dev/shm, and is freed however the run ends."""
    own = os.memfd_create("imtrain-cache")
    os.ftruncate(own, size)
    # Ranks in separate containers cannot open each other's descriptors.
    place = (cluster.node.name, os.stat("/proc/self/ns/pid").st_ino)
    offers = cluster.gather((place, f"/proc/{os.getpid()}/fd/{own}"))
    with open(next(path for other, path in offers if other == place), "r+b") as shared:
        memory = mmap.mmap(shared.fileno(), size)
    cluster.barrier()
    os.close(own)
    return memory


def typical_pixels(split: LabelledImages) -> int:
    """A slot size that holds nine in ten of the split's images."""
    return int(np.quantile([size.pixels for size in sampled_sizes(split)] or [1], 0.9, method="higher"))


def make_cache(mode: str, images: int, slot_pixels: int, cluster: Cluster) -> ImageCache | None:
    """`auto` keeps a split that takes up to 1 GiB and an eighth of the free memory. All ranks decide alike."""
    size, free = images * slot_pixels * 4, min(cluster.gather(available_memory()))
    if mode == "on" and size > free / 2:
        raise UserError(
            f"--cache on needs {size / 2**30:.1f} GiB, more than half of the {free / 2**30:.1f} GiB that are free. "
            "Use --cache off, and python -m imtrain.pack for speed."
        )
    if mode == "auto" and size > min(AUTO_LIMIT, free / 8):
        return None
    return ImageCache(images, slot_pixels, cluster)
