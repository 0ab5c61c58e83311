"""Make the view of an image for one position of one epoch. This is all that a loader worker does."""

import dataclasses
import random

import numpy as np

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.augment import NO_BOX, Augmentation
from imtrain.data.pipeline.cache import CachedPicture, ImageCache, make_cache, typical_pixels
from imtrain.data.pipeline.decode import Box, Unreadable
from imtrain.data.pipeline.labelled import LabelledImages
from imtrain.data.pipeline.preprocessing import Preprocessing
from imtrain.data.pipeline.sampler import keyed_random
from imtrain.system.errors import UserError

LEFT_OUT = -1
MAX_REPLACEMENTS = 100


@dataclasses.dataclass
class Views:
    split: LabelledImages
    preprocessing: Preprocessing
    max_size: int
    """The largest side that will be asked for."""
    augmentation: Augmentation | None = None
    seed: int | None = None
    """Training has one, and puts another image in the place of an unreadable one. Evaluation leaves it out."""
    cache: ImageCache | None = None

    def cached(self, mode: str, cluster: Cluster) -> "Views":
        """The same views, through a cache if `--cache` and the memory allow it. All ranks call this."""
        if mode == "off":
            return self
        slot_pixels = typical_pixels(self.split) if self.augmentation else self.max_size**2
        cache = make_cache(mode, len(self.split), max(cluster.gather(slot_pixels)), cluster)
        return dataclasses.replace(self, cache=cache)

    def make(self, index: int, epoch: int, position: int, out: np.ndarray, failures: dict[str, str]) -> tuple[int, Box]:
        """Fill `out`. Returns the index of the image that was used, or LEFT_OUT, and the box to erase."""
        rng = None if self.seed is None else keyed_random(self.seed, epoch, position)
        for _ in range(MAX_REPLACEMENTS):
            try:
                return index, self._draw(index, rng, out)
            except Unreadable as error:
                failures[self.split.path(index)] = str(error)
            if rng is None:
                return LEFT_OUT, NO_BOX
            index = rng.randrange(len(self.split))
        path, reason = next(iter(failures.items()))
        raise UserError(f"hardly any training image can be read, for example {path}: {reason}. Check --data_dir.")

    def _draw(self, index: int, rng: random.Random | None, out: np.ndarray) -> Box:
        if self.augmentation and rng:
            picture = CachedPicture(self.split, index, self.cache) if self.cache else self.split.open(index)
            return self.augmentation.apply(picture, rng, out)
        # The evaluation view never changes, so the cache keeps the view itself.
        view = self.cache.get(index) if self.cache else None
        if view is None or view.shape != out.shape:
            view = self.preprocessing.evaluation_view(self.split.open(index), len(out))
            if self.cache:
                self.cache.put(index, view)
        out[:] = view
        return NO_BOX
