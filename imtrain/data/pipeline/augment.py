"""What a worker does to one training image: crop, flip, the policies, and the choice of a box to erase."""

import dataclasses
import math
import random
from collections.abc import Sequence

import numpy as np
import torch

from imtrain.data.pipeline.decode import Box, Picture, to_pillow
from imtrain.data.pipeline.policies import AugmentFlags, Policy, build_policies
from imtrain.data.pipeline.preprocessing import Preprocessing, on_canvas, resize, shrink_for
from imtrain.system.settings import seed_libraries
from imtrain.system.sizes import Size

PADDING = 4
NO_BOX = Box(0, 0, 0, 0)
# torchvision's ranges for a box's share of the area, and for its aspect.
CROP_SHARE, CROP_ASPECT = (0.08, 1), (3 / 4, 4 / 3)
ERASED_SHARE, ERASED_ASPECT = (0.02, 0.33), (0.3, 3.3)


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


def _padded_crop(pixels: np.ndarray, rng: random.Random, fill: tuple[int, ...]) -> np.ndarray:
    """The border is zero after normalising. A black one costs about three points in a short CIFAR-10 run."""
    height, width = pixels.shape[:2]
    padded = on_canvas(pixels, Size(height + 2 * PADDING, width + 2 * PADDING), PADDING, PADDING, fill)
    top, left = (int(rng.random() * (2 * PADDING + 1)) for _ in range(2))
    return padded[top : top + height, left : left + width]


def _placed_anywhere(pixels: np.ndarray, size: Size, rng: random.Random, fill: tuple[int, ...]) -> np.ndarray:
    top, left = (int(rng.random() * (room - side + 1)) for room, side in zip(size, pixels.shape[:2], strict=True))
    return on_canvas(pixels, size, top, left, fill)


def _mirrored(pixels: np.ndarray) -> np.ndarray:
    """As an int32 a pixel moves in one piece, which makes the copy several times faster."""
    whole_pixels = torch.from_numpy(pixels.view(np.int32)[:, :, 0])
    return whole_pixels.flip(1).numpy()[:, :, None].view(np.uint8)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    preprocessing: Preprocessing
    hflip: bool = True
    policies: list[Policy] = dataclasses.field(default_factory=list)
    erase_probability: float = 0
    crop_share: Sequence[float] = CROP_SHARE
    crop_aspect: Sequence[float] = CROP_ASPECT
    """As multiples of the input's own aspect."""

    def _cropped(self, picture: Picture, size: Size, rng: random.Random) -> np.ndarray:
        preprocessing = self.preprocessing
        if preprocessing.crop == "pad":
            return _padded_crop(preprocessing.evaluation_view(picture, size), rng, preprocessing.mean_colour)
        if preprocessing.crop == "fit":
            return _placed_anywhere(preprocessing.fitted(picture, size), size, rng, preprocessing.mean_colour)
        aspects = [each * size.aspect for each in self.crop_aspect]
        box = random_crop_box(rng, picture.height, picture.width, self.crop_share, aspects)
        return resized_crop(picture, box, size, preprocessing.interpolation)

    def apply(self, picture: Picture, rng: random.Random, out: np.ndarray) -> Box:
        """Write a random view into `out`, and return the box for the device to erase. `rng` decides everything."""
        size = Size(*out.shape[:2])
        pixels = self._cropped(picture, size, rng)
        if self.hflip and rng.random() < 0.5:
            pixels = _mirrored(pixels)
        out[:] = pixels
        if self.policies:
            seed_libraries(rng.getrandbits(32))  # torchvision's and timm's policies take no generator.
            image = to_pillow(out)
            for policy in self.policies:
                image = policy(image, rng)
            out[:] = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(out.shape)
        if rng.random() < self.erase_probability:
            return _random_box(rng, *size, ERASED_SHARE, [each * size.aspect for each in ERASED_ASPECT]) or NO_BOX
        return NO_BOX


def build_augmentation(flags: AugmentFlags, preprocessing: Preprocessing) -> Augmentation | None:
    if flags.no_data_augment:
        return None
    erase_probability = flags.random_erase_prob if flags.random_erase else 0
    policies = build_policies(flags, preprocessing)
    return Augmentation(
        preprocessing, not flags.no_hflip, policies, erase_probability, flags.crop_scale, flags.crop_ratio
    )
