"""How an image reaches a model when nothing is random: resizing, and the view that evaluation takes."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from imtrain.data.pipeline.decode import Box, Picture, whole
from imtrain.data.pipeline.pixels import from_pillow, to_pillow
from imtrain.system.sizes import PlainSize, Size

SMALL_IMAGE = 64  # Up to this side, images are treated as CIFAR's are.
LONGEST_ASPECT = 4  # Evaluation trims longer images first, so that a 1x10000 strip is not blown up whole.
BLACK = (0, 0, 0)


class ViewMode(NamedTuple):
    """The evaluation view, as timm's configurations describe it."""

    crop_mode: str
    crop_pct: float


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How images reach a model. The fields are named after their flags."""

    input_image_size: PlainSize
    val_image_size: PlainSize
    input_image_crop: float
    crop: str
    interpolation: str
    mean: list[float]
    std: list[float]
    pixel_range: list[float] | None = None
    """The values of black and white in images deeper than 8 bits."""
    crop_mode: str = "center"
    """How evaluation resizes for the `resized` crop, by timm's names."""

    @property
    def size(self) -> Size:
        return Size.of(self.input_image_size)

    @property
    def val_size(self) -> Size:
        return Size.of(self.val_image_size)

    @property
    def view_mode(self) -> ViewMode:
        """`pad` and `fit` evaluate the whole image."""
        if self.crop == "resized":
            return ViewMode(self.crop_mode, self.input_image_crop)
        return ViewMode("squash" if self.crop == "pad" else "border", 1.0)

    @functools.cached_property
    def mean_colour(self) -> tuple[int, ...]:
        return tuple(round(255 * channel) for channel in self.mean)

    def evaluation_view(self, picture: Picture, size: Size) -> np.ndarray:
        """Resize to size / crop and take the centre, with the rounding of torchvision and timm."""
        mode, share = self.view_mode
        frame = Size(*(max(1, int(side / share)) for side in size))
        if mode == "border":
            return _centre(self.fitted(picture, frame), size, self.mean_colour)
        if mode == "squash":
            return _centre(self._resized(picture, whole(picture), frame), size, BLACK)
        box = _trimmed(picture, frame)
        return _centre(self._resized(picture, box, _covering(box, frame)), size, BLACK)

    def fitted(self, picture: Picture, frame: Size) -> np.ndarray:
        """The whole image with its shape kept, as large as fits into the frame."""
        ratio = max(picture.height / frame.height, picture.width / frame.width)
        size = Size(max(1, round(picture.height / ratio)), max(1, round(picture.width / ratio)))
        return self._resized(picture, whole(picture), size)

    def _resized(self, picture: Picture, box: Box, size: Size) -> np.ndarray:
        # Twice the needed pixels, so that the result is shaped by the resize filter and not by the decoder's.
        shrink = shrink_for(box, Size(2 * size.height, 2 * size.width))
        return resize(picture.region(box, shrink), *size, self.interpolation)


def _trimmed(picture: Picture, frame: Size) -> Box:
    height = min(picture.height, max(1, int(LONGEST_ASPECT * picture.width / frame.aspect)))
    width = min(picture.width, max(1, int(LONGEST_ASPECT * picture.height * frame.aspect)))
    return Box((picture.height - height) // 2, (picture.width - width) // 2, height, width)


def _covering(box: Box, frame: Size) -> Size:
    """The smallest size of the box's shape that covers the frame."""
    if frame.height == frame.width:
        short = min(box.height, box.width)
        return Size(frame.height * box.height // short, frame.width * box.width // short)
    ratio = min(box.height / frame.height, box.width / frame.width)
    return Size(round(box.height / ratio), round(box.width / ratio))


def _centre(pixels: np.ndarray, size: Size, fill: tuple[int, ...]) -> np.ndarray:
    height, width = pixels.shape[:2]
    if height < size.height or width < size.width:
        larger = Size(max(height, size.height), max(width, size.width))
        pixels = on_canvas(pixels, larger, (larger.height - height) // 2, (larger.width - width) // 2, fill)
        height, width = larger
    return Box(round((height - size.height) / 2), round((width - size.width) / 2), *size).cut(pixels)


def on_canvas(pixels: np.ndarray, size: Size, top: int, left: int, fill: tuple[int, ...]) -> np.ndarray:
    """One image, or several alike."""
    *count, height, width, _ = pixels.shape
    canvas = np.full((*count, *size, 1), int.from_bytes(fill, "little"), "<u4").view(np.uint8)  # A pixel at a time.
    canvas[..., top : top + height, left : left + width, :] = pixels
    return canvas


def shrink_for(box: Box, needed: Size) -> int:
    return min(strongest_shrink(box.height, needed.height), strongest_shrink(box.width, needed.width))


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
