"""A picture for random crops, served from the few scales that most of its crops need.

Which scale a crop is cut from does not depend on the cache, so neither does any pixel.
"""

from collections.abc import Callable

import numpy as np

from imtrain.data.pipeline.cache import FORMS, ImageCache
from imtrain.data.pipeline.decode import Box, Picture, PngPicture, whole
from imtrain.data.pipeline.pixels import shown_to_pillow, with_padding, without_padding
from imtrain.system.sizes import Size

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
