"""Resizing, the evaluation transform and the training augmentations, which run in the loader's workers."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from imtrain.config.options import Options
from imtrain.data.decode import Box, Picture, whole
from imtrain.data.formats import as_words, from_pillow, to_pillow
from imtrain.system.errors import UserError, first_line
from imtrain.system.settings import seed_libraries
from imtrain.system.sizes import PlainSize, Size

# How an image reaches a model when nothing is random: resizing, and the view that evaluation takes.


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


# The augmentations that follow the crop and the flip. Each is a function of a picture and a generator.


Policy = Callable[[Image.Image, random.Random], Image.Image]
"""It gives an RGB image of the size that it got. Its generator depends on the seed, epoch and position alone."""
Colour = tuple[int, ...]
Transform = Callable[[Image.Image], Image.Image]


def build_policies(opt: Options, preprocessing: Preprocessing) -> list[Policy]:
    """In the order in which they are applied."""
    fill = BLACK if opt.augment_fill == "black" else preprocessing.mean_colour
    # Pillow cannot rotate or shear with Lanczos.
    resample = Image.Resampling[preprocessing.interpolation.replace("lanczos", "bicubic").upper()]
    policies: list[Policy] = []
    if opt.vflip:
        policies.append(_sometimes_upside_down)
    if opt.rotate:
        policies.append(partial(_rotated, degrees=opt.rotate, resample=resample, fill=fill))
    is_small = max(preprocessing.size) <= SMALL_IMAGE
    transforms = _library_transforms(opt, is_small, resample, fill)
    policies += [_as_policy(transform) for transform in transforms]
    return policies


def _sometimes_upside_down(image: Image.Image, rng: random.Random) -> Image.Image:
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if rng.random() < 0.5 else image


def _rotated(
    image: Image.Image, rng: random.Random, degrees: float, resample: Image.Resampling, fill: Colour
) -> Image.Image:
    return image.rotate(rng.uniform(-degrees, degrees), resample, fillcolor=fill)


def _as_policy(transform: Transform) -> Policy:
    return lambda image, rng: transform(image)


def _library_transforms(opt: Options, is_small: bool, resample: Image.Resampling, fill: Colour) -> list[Transform]:
    if not (opt.auto_augment or opt.trivial_augment or opt.rand_augment or opt.color_jitter):
        return []  # Importing torchvision takes a second.
    from torchvision.transforms import v2

    transforms: list[Transform] = []
    interpolation = v2.InterpolationMode[resample.name]
    if opt.auto_augment:
        transforms.append(
            v2.AutoAugment(v2.AutoAugmentPolicy["CIFAR10" if is_small else "IMAGENET"], interpolation, fill)
        )
    if opt.trivial_augment:
        transforms.append(v2.TrivialAugmentWide(interpolation=interpolation, fill=fill))
    if opt.rand_augment:
        transforms.append(_rand_augment(opt.rand_augment, resample, fill))
    if strength := opt.color_jitter:
        transforms.append(v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength))
    return transforms


def _rand_augment(setting: str, resample: Image.Resampling, fill: Colour) -> Transform:
    from timm.data import rand_augment_transform

    config = f"rand-m{setting}-mstd0.5-inc1" if setting.isdigit() else setting
    try:
        return rand_augment_transform(config, {"img_mean": fill, "interpolation": resample})
    except (AssertionError, ValueError) as error:
        example = "Give a magnitude such as 9, or a policy such as rand-m9-mstd0.5-inc1."
        raise UserError(f"timm refuses --rand_augment {config} ({first_line(error)}). {example}") from error


# What a worker does to training images: crop, flip, the policies, and the choice of a box to erase.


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

    def random_crop(self, picture: Picture, size: Size, rng: random.Random) -> np.ndarray:
        aspects = [each * size.aspect for each in self.crop_aspect]
        box = random_crop_box(rng, picture.height, picture.width, self.crop_share, aspects)
        return resized_crop(picture, box, size, self.preprocessing.interpolation)

    def usual_shrinks(self, picture: Picture, size: Size) -> list[int]:
        """The reductions that most of `random_crop`'s boxes allow, the weakest first."""
        least, most = self.crop_share
        whole_shrink = shrink_for(whole(picture), size)
        if whole_shrink == 1:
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


def build_augmentation(opt: Options, preprocessing: Preprocessing) -> Augmentation | None:
    if opt.no_data_augment:
        return None
    return Augmentation(
        preprocessing,
        hflip=not opt.no_hflip,
        policies=build_policies(opt, preprocessing),
        erase_probability=opt.random_erase_prob if opt.random_erase else 0,
        crop_share=opt.crop_scale,
        crop_aspect=opt.crop_ratio,
    )
