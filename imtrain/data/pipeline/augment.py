"""What a worker does to training images: crop, flip, the policies, and the choice of a box to erase."""

import dataclasses
import math
import random
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from imtrain.data.pipeline.decode import Box, Picture, whole
from imtrain.data.pipeline.pixels import as_words, to_pillow
from imtrain.data.pipeline.policies import AugmentFlags, Policy, build_policies
from imtrain.data.pipeline.preprocessing import Preprocessing, on_canvas, resize, shrink_for, strongest_shrink
from imtrain.system.settings import seed_libraries
from imtrain.system.sizes import Size

PADDING = 4
NO_BOX = Box(0, 0, 0, 0)
# torchvision's ranges for a box's share of the area, and for its aspect.
CROP_SHARE, CROP_ASPECT = (0.08, 1), (3 / 4, 4 / 3)
ERASED_SHARE, ERASED_ASPECT = (0.02, 0.33), (0.3, 3.3)
USUAL_CROPS = (0.03, 0.7)  # From 0 for the smallest share of the area to 1 for the largest.


def resized_crop(picture: Picture, box: Box, size: Size, interpolation: str) -> np.ndarray:
    return resize(picture.region(box, shrink_for(box, size)), *size, interpolation)


def _random_box(
    rng: random.Random, height: int, width: int, share: Sequence[float], aspect: Sequence[float]
) -> Box | None:
    """A box with a uniform share of the area and a log-uniform aspect, if one of ten tries fits."""
    narrowest, widest = aspect
    for _ in range(10):
        area = height * width * rng.uniform(*share)
        ratio = math.exp(rng.uniform(math.log(narrowest), math.log(widest)))
        box_height, box_width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = int(rng.random() * (height - box_height + 1))
            left = int(rng.random() * (width - box_width + 1))
            return Box(top, left, box_height, box_width)
    return None


def random_crop_box(
    rng: random.Random,
    height: int,
    width: int,
    share: Sequence[float] = CROP_SHARE,
    aspect: Sequence[float] = CROP_ASPECT,
) -> Box:
    """A draw from the distribution of torchvision's RandomResizedCrop."""
    box = _random_box(rng, height, width, share, aspect)
    if box is not None:
        return box
    narrowest, widest = aspect
    box_height, box_width = min(height, max(1, round(width / narrowest))), min(width, max(1, round(height * widest)))
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)


def _shift(images: np.ndarray, rngs: list[random.Random], fill: tuple[int, ...]) -> None:
    """Pad and crop. The border is zero after normalising: a black one costs three points in a short CIFAR-10 run."""
    count, height, width = images.shape[:3]
    padded = as_words(on_canvas(images, Size(height + 2 * PADDING, width + 2 * PADDING), PADDING, PADDING, fill))
    draws = np.array([rng.random() for rng in rngs for _ in range(2)])
    tops, lefts = (draws * (2 * PADDING + 1)).astype(int).reshape(count, 2).T
    as_words(images)[:] = sliding_window_view(padded, (height, width), (1, 2))[np.arange(count), tops, lefts]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Each image has a generator, which decides everything."""

    preprocessing: Preprocessing
    hflip: bool = True
    policies: list[Policy] = dataclasses.field(default_factory=list)
    erase_probability: float = 0
    crop_share: Sequence[float] = CROP_SHARE
    crop_aspect: Sequence[float] = CROP_ASPECT
    """As multiples of the input's own aspect."""
    reduces_any_format: bool = True
    """Whether crops of a large PNG, say, come from a reduced copy, as those of a JPEG do."""

    def random_crop(self, picture: Picture, size: Size, rng: random.Random) -> np.ndarray:
        aspects = [each * size.aspect for each in self.crop_aspect]
        box = random_crop_box(rng, picture.height, picture.width, self.crop_share, aspects)
        return resized_crop(picture, box, size, self.preprocessing.interpolation)

    def usual_shrinks(self, picture: Picture, size: Size) -> list[int]:
        """The reductions that most of `random_crop`'s boxes allow, the weakest first."""
        least, most = self.crop_share
        whole_shrink = shrink_for(whole(picture), size)
        if whole_shrink == 1 or not (picture.decodes_reduced or self.reduces_any_format):
            return [1]

        def shrink_at(quantile: float) -> int:
            area = picture.height * picture.width * (least + quantile * (most - least))
            return min(whole_shrink, strongest_shrink(int(math.sqrt(area * size.aspect)), size.width))

        weakest, strongest = map(shrink_at, USUAL_CROPS)
        return [each for each in (1, 2, 4, 8) if weakest <= each <= (strongest if picture.decodes_reduced else weakest)]

    def placed_anywhere(self, pixels: np.ndarray, size: Size, rng: random.Random) -> np.ndarray:
        top, left = (int(rng.random() * (room - side + 1)) for room, side in zip(size, pixels.shape[:2], strict=True))
        return on_canvas(pixels, size, top, left, self.preprocessing.mean_colour)

    def finish(self, images: np.ndarray, rngs: list[random.Random], boxes: np.ndarray) -> None:
        """Change some cropped images in place, and note in `boxes` what the device is to erase."""
        if self.preprocessing.crop == "pad":
            _shift(images, rngs, self.preprocessing.mean_colour)
        if self.hflip:
            words, flipped = as_words(images), np.flatnonzero([rng.random() < 0.5 for rng in rngs])
            words[flipped] = words[flipped, :, ::-1]
        if self.policies:
            for pixels, rng in zip(images, rngs, strict=True):
                self._apply_policies(pixels, rng)
        if self.erase_probability:
            boxes[:] = [self._erased_box(Size(*images.shape[1:3]), rng) for rng in rngs]

    def _apply_policies(self, pixels: np.ndarray, rng: random.Random) -> None:
        seed_libraries(rng.getrandbits(32))  # torchvision's and timm's policies take no generator.
        image = to_pillow(pixels)
        for policy in self.policies:
            image = policy(image, rng)
        pixels[:] = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(pixels.shape)

    def _erased_box(self, size: Size, rng: random.Random) -> Box:
        if rng.random() >= self.erase_probability:
            return NO_BOX
        return _random_box(rng, *size, ERASED_SHARE, [each * size.aspect for each in ERASED_ASPECT]) or NO_BOX


def build_augmentation(flags: AugmentFlags, preprocessing: Preprocessing, first_format: int) -> Augmentation | None:
    """A run that began with format 1 keeps the pixels of that time."""
    if flags.no_data_augment:
        return None
    return Augmentation(
        preprocessing,
        hflip=not flags.no_hflip,
        policies=build_policies(flags, preprocessing, samples_nearest=first_format == 1),
        erase_probability=flags.random_erase_prob if flags.random_erase else 0,
        crop_share=flags.crop_scale,
        crop_aspect=flags.crop_ratio,
        reduces_any_format=first_format > 1,
    )
