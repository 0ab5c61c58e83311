"""Make the view of an image for one position of one epoch. This is all that a loader worker does."""

import dataclasses
import mmap
import random

import numpy as np

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.augment import NO_BOX, Augmentation
from imtrain.data.pipeline.cache import CachedPicture, ImageCache, make_cache, typical_pixels
from imtrain.data.pipeline.decode import Box, Picture, Unreadable
from imtrain.data.pipeline.labelled import LabelledImages
from imtrain.data.pipeline.preprocessing import Preprocessing
from imtrain.data.pipeline.sampler import keyed_random
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

LEFT_OUT = -1
MAX_REPLACEMENTS = 100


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

    def __post_init__(self) -> None:
        # Which images have passed the check for damage, which takes a full decode. Forked workers share it.
        self.is_sound = np.frombuffer(mmap.mmap(-1, len(self.split)), bool)

    def share_checks(self, cluster: Cluster) -> None:
        """Spare each rank the checks that the others have made."""
        if cluster.size > 1:
            for theirs in cluster.gather(np.packbits(self.is_sound)):
                self.is_sound |= np.unpackbits(theirs, count=len(self.is_sound)).view(bool)

    def cached(self, mode: str, cluster: Cluster) -> "Views":
        """The same views, through a cache if `--cache` and the memory allow it. All ranks call this."""
        if mode == "off":
            return self
        slot_pixels = typical_pixels(self.split) if self.augmentation else self.max_size.pixels
        cache = make_cache(mode, len(self.split), max(cluster.gather(slot_pixels)), cluster)
        return dataclasses.replace(self, cache=cache)

    def make(self, index: int, epoch: int, position: int, out: np.ndarray, failures: dict[int, str]) -> tuple[int, Box]:
        """Fill `out`. Returns the index of the image that was used, or LEFT_OUT, and the box to erase."""
        rng = None if self.seed is None else keyed_random(self.seed, epoch, position)
        for _ in range(MAX_REPLACEMENTS):
            try:
                box = self._draw(index, rng, out)
                self.is_sound[index] = True
                return index, box
            except Unreadable as error:
                failures[index] = str(error)
            if rng is None:
                return LEFT_OUT, NO_BOX
            index = rng.randrange(len(self.split))
        index, reason = next(iter(failures.items()))
        path = self.split.path(index)
        raise UserError(f"hardly any training image can be read, for example {path}: {reason}. Check --data_dir.")

    def _draw(self, index: int, rng: random.Random | None, out: np.ndarray) -> Box:
        def open_file() -> Picture:
            return self.split.open(index, self.is_sound[index])

        if self.augmentation and rng:
            picture = CachedPicture(open_file, index, self.cache) if self.cache else open_file()
            return self.augmentation.apply(picture, rng, out)
        # The evaluation view never changes, so the cache keeps the view itself.
        view = self.cache.get(index) if self.cache else None
        if view is None or view.shape != out.shape:
            view = self.preprocessing.evaluation_view(open_file(), Size(*out.shape[:2]))
            if self.cache:
                self.cache.put(index, view)
        out[:] = view
        return NO_BOX
