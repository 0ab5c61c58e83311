"""All that the pipeline asks of a data source."""

import contextlib
from typing import Protocol

import numpy as np

from imtrain.data.pipeline.decode import Picture, Unreadable
from imtrain.data.pipeline.opening import StoredImage
from imtrain.system.sizes import Size

SAMPLED_IMAGES = 32


class LabelledImages(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def __len__(self) -> int: ...

    def path(self, index: int) -> str:
        """What to call the image in a message."""

    def read(self, index: int) -> StoredImage: ...

    def open(self, index: int, is_sound: bool = False) -> Picture:
        """An image that `is_sound` has been decoded before, and is not checked for damage again."""


def sampled_indices(split: LabelledImages) -> list[int]:
    return np.linspace(0, len(split) - 1, SAMPLED_IMAGES).astype(int).tolist()


def sampled_sizes(split: LabelledImages) -> list[Size]:
    sizes = []
    for index in sampled_indices(split):
        with contextlib.suppress(Unreadable):
            picture = split.open(index)
            sizes.append(Size(picture.height, picture.width))
    return sizes
