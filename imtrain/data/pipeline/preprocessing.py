"""How an image reaches a model when nothing is random: resizing, and the view that evaluation takes."""

import dataclasses
import functools

import numpy as np
import torch
from PIL import Image

from imtrain.data.pipeline.decode import Box, Picture, from_pillow, to_pillow, whole

SMALL_IMAGE = 64  # Up to this side, images are treated as CIFAR's are.
LONGEST_ASPECT = 4  # Evaluation trims longer images first, so that a 1x10000 strip is not blown up whole.


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How images reach a model. The fields are named after their flags."""

    input_image_size: int
    val_image_size: int
    input_image_crop: float
    crop: str
    interpolation: str
    mean: list[float]
    std: list[float]
    pixel_range: list[float] | None = None
    """The values of black and white in images deeper than 8 bits."""

    @functools.cached_property
    def mean_colour(self) -> tuple[int, ...]:
        return tuple(round(255 * channel) for channel in self.mean)

    def evaluation_view(self, picture: Picture, size: int) -> np.ndarray:
        """The whole image for `pad`; else the centre after resizing the short side, with torchvision's rounding."""
        short = min(picture.height, picture.width)
        resized_short = size if self.crop == "pad" else int(size / self.input_image_crop)
        # Twice the needed pixels, so that the result is shaped by the resize filter and not by the decoder's.
        shrink = strongest_shrink(short, 2 * resized_short)
        if self.crop == "pad":
            return resize(picture.region(whole(picture), shrink), size, size, self.interpolation)
        height, width = (min(side, LONGEST_ASPECT * short) for side in (picture.height, picture.width))
        trimmed = Box((picture.height - height) // 2, (picture.width - width) // 2, height, width)
        pixels = picture.region(trimmed, shrink)
        height, width = resized_short * height // short, resized_short * width // short
        centre = Box(round((height - size) / 2), round((width - size) / 2), size, size)
        return centre.cut(resize(pixels, height, width, self.interpolation))


def strongest_shrink(side: int, needed: int) -> int:
    """The strongest of libjpeg-turbo's fast reductions that leaves `needed` pixels."""
    for shrink in (8, 4, 2):
        if side >= shrink * needed:
            return shrink
    return 1


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """Pillow's antialiased resize, by torch's faster uint8 kernels."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if interpolation not in ("bilinear", "bicubic"):
        return from_pillow(to_pillow(pixels).resize((width, height), Image.Resampling[interpolation.upper()]))
    # Only a dense channels_last tensor takes the kernel's path without repacking.
    image = torch.from_numpy(np.ascontiguousarray(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(image, (height, width), mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)
