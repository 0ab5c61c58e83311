"""All that the pipeline asks of a data source."""

from typing import Protocol

import numpy as np

from imtrain.data.pipeline.decode import Picture


class LabelledImages(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def __len__(self) -> int: ...

    def path(self, index: int) -> str:
        """What to call the image in a message."""

    def open(self, index: int, is_sound: bool = False) -> Picture:
        """An image that `is_sound` has been decoded before, and is not checked for damage again."""
